import sys

import pytest

from jaxrl.config.loading import load_config
from jaxrl.support.errors import InputError
from jaxrl.telemetry.sinks import registry
from jaxrl.telemetry.sinks.registry import prepare_sinks, sink_name
from tests.telemetry.recording import Recorder, add_window, start

RECORDER = "tests.telemetry.recording:Recorder"


def prepare(*names, extra=(), **options):
    return prepare_sinks(load_config({"logging": {"sinks": names, **options}}).logging, extra)


def test_each_name_gives_one_new_sink_with_its_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, mine = ["console", "tensorboard", "wandb", "mlflow", RECORDER], Recorder()
    options = {"options": {"Recorder": {"rate": 3}}, "tensorboard": {"episodes_per_second": 7}}
    *named, last = prepare(*names, "console", extra=[mine], **options)
    assert [sink_name(sink) for sink in named] == names
    assert [sink.episodes_per_second for sink in named] == [0, 7, 4, 50, 3]
    assert last is mine
    assert list(tmp_path.iterdir()) == []


def test_another_package_registers_a_sink(tmp_path, monkeypatch, request):
    package = tmp_path / "plugin-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    entries = f"[jaxrl.sinks]\nrecorder = {RECORDER}\nbroken = no_such_module:Sink\n"
    (package / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    registry._registered.cache_clear()
    request.addfinalizer(registry._registered.cache_clear)

    (sink,) = prepare("recorder", options={"recorder": {"rate": 2}})
    assert (type(sink), sink.episodes_per_second) == (Recorder, 2)
    with pytest.raises(InputError, match="Did you mean 'recorder'"):
        prepare("recordr")
    with pytest.raises(InputError, match="no_such_module"):
        prepare("broken")


@pytest.mark.parametrize(
    ("names", "arguments", "message"),
    [
        (["tensorbord"], {}, "Did you mean 'tensorboard'"),
        (["pathlib:Path"], {}, "not a subclass of jaxrl.Sink"),
        ([RECORDER], {"options": {"Recorder": {"colour": 1}}}, "colour.*logging.options.Recorder"),
        ([], {"extra": [Recorder]}, "not an instance"),
        ([], {"extra": Recorder()}, "must be a list"),
    ],
)
def test_bad_sinks_are_refused(names, arguments, message):
    with pytest.raises(InputError, match=message):
        prepare(*names, **arguments)


@pytest.mark.parametrize(
    ("sink", "package"), [("wandb", "wandb"), ("mlflow", "mlflow"), ("mlflow", "alembic")]
)
def test_a_missing_package_gets_its_install_command(monkeypatch, sink, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install .*{package}"):
        prepare(sink, mlflow={"tracking_uri": "sqlite:///unused.db"})


def test_the_sink_in_the_docs_is_short_and_works(tmp_path, request):
    page = (request.config.rootpath / "docs/logging.md").read_text()
    source, names = page.split("```python\n")[1].split("```")[0], {}
    assert len(source.splitlines()) < 20
    exec(source, names)
    logbook, dispatcher = start(tmp_path, [names["BestReturn"]()])
    add_window(logbook, 1)
    assert dispatcher.close("finished") == []
    assert (tmp_path / "best.txt").read_text() == "finished: 50.0\n"
