import sys

import pytest

from jaxrl.cli.main import main
from jaxrl.runs.folder import RunFolder
from jaxrl.telemetry.sink import SystemSample
from tests.telemetry import recording
from tests.telemetry.recording import Recorder, make_run

RECORDER = "tests.telemetry.recording:Recorder"


@pytest.fixture
def opened(monkeypatch):
    sinks, original = [], Recorder.open
    monkeypatch.setattr(Recorder, "open", lambda *call: (sinks.append(call[0]), original(*call)))
    return sinks


def sync(path, *arguments, to=RECORDER):
    return main(["sync", str(path), "--to", to, *arguments])


def test_a_run_is_replayed_and_its_own_sinks_are_not_imported(tmp_path, opened, capsys):
    make_run(tmp_path, "total_steps: 7\nlogging: {sinks: ['colorsys:Sink'], info: []}\n")
    sys.modules.pop("colorsys", None)
    assert sync(tmp_path) == 0
    (sink,) = opened
    assert (sink.steps(), sink.column("step")) == ([100, 200, 300], [99, 100, 199, 200, 299, 300])
    assert (len(sink.of(SystemSample)), sink.status, sink.info.total_steps) == (5, "finished", 7)
    assert "colorsys" not in sys.modules
    assert capsys.readouterr().out == f"Sent {tmp_path} to {RECORDER}.\n"


def test_stored_options_apply_unless_overridden(tmp_path, opened):
    make_run(tmp_path, "logging: {options: {Recorder: {rate: 3}}}\n")
    assert [sync(tmp_path), sync(tmp_path, "logging.options.Recorder.rate=4")] == [0, 0]
    assert [sink.episodes_per_second for sink in opened] == [3, 4]


def test_a_run_killed_in_mid_line_is_sent_as_interrupted(tmp_path, opened):
    make_run(tmp_path, status="running")
    for log in ("episodes.csv", "metrics.jsonl"):
        (tmp_path / log).write_bytes((tmp_path / log).read_bytes()[:-3])
    assert sync(tmp_path) == 0
    (sink,) = opened
    assert (sink.steps(), sink.column("step")[-1], sink.status) == ([100, 200], 299, "interrupted")


def test_a_study_is_sent_member_by_member_past_one_that_is_running(tmp_path, opened, capsys):
    (tmp_path / "study.json").write_text("{}")
    for member in ("a/seed-0", "a/seed-1", "b/seed-0"):
        make_run(tmp_path / member, group=member[0], status="running")
    live = RunFolder.reopen(tmp_path / "a/seed-1")
    assert sync(tmp_path) == 1
    live.close()
    assert [(sink.info.group, len(sink.steps())) for sink in opened] == [("a", 3), ("b", 3)]
    assert opened[0].info.id != opened[1].info.id
    assert "seed-1 is in use" in capsys.readouterr().err


def test_a_failing_sink_exits_with_1(tmp_path, monkeypatch, capsys):
    make_run(tmp_path)
    monkeypatch.setattr(recording.Recorder, "write", lambda *_: 1 / 0)
    assert sync(tmp_path) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert "missed 3 metrics rows, 5 system samples" in errors


@pytest.mark.parametrize(
    ("folder", "sink", "arguments", "message"),
    [
        ("absent", "console", [], "no such folder"),
        ("run", "wand", [], "Did you mean 'wandb'"),
        ("run", "console", ["seed=1"], "only logging keys"),
        ("run", "console", ["logging.console.interval=-1"], "logging.console.interval"),
        ("run", "mlflow", [], "add logging.mlflow.tracking_uri=http://"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, capsys, monkeypatch, folder, sink, arguments, message):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with recording.refusing_server() as address:
        make_run(tmp_path / "run", f"logging: {{mlflow: {{tracking_uri: 'http://{address}'}}}}\n")
        assert sync(tmp_path / folder, *arguments, to=sink) == 2
    assert message in capsys.readouterr().err
