"""What is public is promised for good, so it must be exactly what the manual lists."""

import inspect
import re
from pathlib import Path

import jaxrl
from jaxrl.cli.main import COMMANDS, command_parser
from jaxrl.policy.evaluation import Evaluation

DOCS = Path(__file__).parents[1] / "docs"
PYTHON = (DOCS / "python.md").read_text()


def listed(page, first_cell):
    """Map what the first cell of a table's row names to the code in its second."""
    rows = re.findall(rf"(?m)^\| `{first_cell}[^`]*` \|([^|]*)\|(?=.*\|)", page)
    return {name: set(re.findall(r"`(.+?)`", cell)) for name, cell in rows}


def test_the_names():
    assert set(re.findall(r"jaxrl\.([A-Za-z]\w*)", PYTHON)) == set(jaxrl.__all__) == set(dir(jaxrl))
    assert [getattr(jaxrl, name).__name__ for name in jaxrl.__all__] == jaxrl.__all__


def test_the_signatures():
    for function in (jaxrl.fit, jaxrl.sweep, jaxrl.tune, jaxrl.make, jaxrl.load_run, jaxrl.report):
        bare = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(function).parameters.values()
        ]
        assert f"jaxrl.{function.__name__}{inspect.Signature(bare)}" in " ".join(PYTHON.split())


def members(kind):
    on_instances = re.findall(r"\bself\.(\w+)", inspect.getsource(kind))
    names = {*dir(kind), *inspect.get_annotations(kind), *on_instances}
    if issubclass(kind, Exception):
        names -= set(dir(Exception))
    if issubclass(kind, jaxrl.Algorithm) and kind is not jaxrl.Algorithm:
        names -= members(jaxrl.Algorithm)
    return {name for name in names if not name.startswith("_")}


def test_the_members_of_classes():
    public = {name: getattr(jaxrl, name) for name in jaxrl.__all__}
    found = {name: members(kind) for name, kind in public.items() if inspect.isclass(kind)}
    assert found == listed(PYTHON, r"jaxrl\.(\w+)")


def test_the_members_of_an_evaluation():
    sentence = re.search(r"`run.evaluate` returns(.*)", PYTHON)[1]
    assert members(Evaluation) == set(re.findall(r"`(\w+)`", sentence))


def test_the_commands_and_their_options():
    found = {
        name: set(command_parser(name)._option_string_actions) - {"-h", "--help"}
        for name in COMMANDS
    }
    assert found == listed((DOCS / "commands.md").read_text(), r"([a-z-]+)")
