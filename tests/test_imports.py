"""Imports run one way between the packages."""

import ast
from pathlib import Path

import jaxrl

PACKAGE = Path(jaxrl.__file__).parent
BASICS = {"errors", "messages", "imports", "jaxprs", "returns", "trees", "streams", "reductions"}
BASICS |= {"batch", "precision", "resources", "signals", "sums", "files", "redaction", "bytecode"}
# Each may import only those before it.
LAYERS = ["config", "networks", "envs", "algorithms", "core", "telemetry", "drivers", "runs"]
LAYERS += ["diagnosis", "policy", "analysis", "training", "experiments", "cli"]
MAY_IMPORT = (
    {name: set(LAYERS[:index]) for index, name in enumerate(LAYERS)}
    | {
        "telemetry": {"config"},
        "runs": {"config", "telemetry"},
        "train": {"cli"},
        "__main__": {"cli"},
    }
    | {name: set() for name in BASICS}
)


def part_of(names):
    """Diagnosis is kept with the experiments, but is a layer of its own, which training uses."""
    return "diagnosis" if tuple(names[:2]) == ("experiments", "diagnosis") else names[0]


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (part_of(name.split(".")[1:]) for name in names if name.startswith("jaxrl."))


def test_each_package_imports_only_those_beneath_it():
    upward = {}
    for file in PACKAGE.rglob("*.py"):
        part = part_of(file.relative_to(PACKAGE).parts).removesuffix(".py")
        if part != "__init__":
            allowed = MAY_IMPORT[part] | BASICS | {part, "__version__", *jaxrl.__all__}
            if extra := set(imported_parts(file)) - allowed:
                upward[str(file.relative_to(PACKAGE))] = extra
    assert upward == {}
