"""Imports run one way, between the packages and between the files."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import jaxrl

PACKAGE = Path(jaxrl.__file__).parent
# Each may import only those before it.
LAYERS = ["support", "numerics", "returns", "config", "telemetry", "runs", "networks", "envs"]
LAYERS += ["algorithms", "core", "drivers", "policy", "analysis", "training", "studies", "cli"]
LAYERS += ["train", "__main__"]
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"
}
PUBLIC = {name: module for module, names in jaxrl._HOMES.items() for name in names}


def imported_by(file):
    """Wherever the import stands: in a function, or only for type checking."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in (x.removeprefix("jaxrl.") for x in names if x.startswith("jaxrl.")):
            if name != "__version__":
                yield name if name in FILES else PUBLIC.get(name) or name.rpartition(".")[0]


def test_each_package_imports_only_those_beneath_it():
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    edges = [(module, other) for module, file in FILES.items() for other in imported_by(file)]
    assert [edge for edge in edges if layer(edge[1]) > layer(edge[0])] == []


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(imported_by(file)) for module, file in FILES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)
