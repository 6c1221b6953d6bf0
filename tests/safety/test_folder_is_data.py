"""A run or a study from someone else makes no command import, contact or write anything."""

import json
import re
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest
import yaml

import jaxrl
from jaxrl.config.raw import flatten
from tests.safety import parts
from tests.small_runs import PPO

CODE = {
    "env.id": ["{}:thing", "gymnasium:{}:Thing-v0"],
    "env.wrappers": [["{}:thing"]],
    "env.randomize_model": ["{}:thing"],
    "network.kind": ["{}:thing"],
    "algorithm.name": ["{}:thing"],
    "algorithm.optimizer": ["{}:thing"],
    "logging.sinks": [["{}:thing"]],
    "callbacks.on_episode": [["{}:thing"]],
    "callbacks.on_step": [["{}:thing"]],
    "evaluation.opponent": ["{}:thing"],
    "evaluation.baseline": ["{}:thing"],
    "imitate.policy": ["{}:thing"],
}
PLANTED = [
    {key: json.loads(json.dumps(value).replace("{}", module))}
    for key, values in CODE.items()
    for value in values
    for module in ("planted", "given")
]
PLANTED += [
    {"logging.sinks": ["mlflow"], "logging.mlflow.tracking_uri": "http://SERVER"},
    {"logging.sinks": ["mlflow"], "logging.mlflow.tracking_uri": "sqlite:///elsewhere.db"},
    {"logging.sinks": ["mlflow"]},
    {"logging.sinks": ["wandb"], "logging.wandb.mode": "online"},
    {"logging.sinks": ["wandb"], "logging.wandb.tags": ["${env:MINE}"]},
    {"logging.sinks": ["trackio"]},
    {"logging.info": ["${env:MINE}"]},
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sender") / "study"
    keys = {"env": {"id": "gymnasium:CartPole-v1", "workers": 0}, "total_steps": 64}
    jaxrl.sweep(PPO, keys, seeds=[0], run_dir=folder)
    return folder


@pytest.fixture
def server(monkeypatch):
    """It never answers. A caller would wait in its queue."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield address
        with pytest.raises(BlockingIOError):
            listener.accept()


def receive(study, changes):
    """A copy of the study in the current folder, with these keys in every config."""
    shutil.copytree(study, ".", dirs_exist_ok=True)
    config = yaml.safe_load(Path("seed-0/config.yaml").read_text())
    for key, value in changes.items():
        *blocks, last = key.split(".")
        block = config
        for name in blocks:
            block = block.setdefault(name, {})
        block[last] = value
    Path("seed-0/config.yaml").write_text(yaml.safe_dump(config))
    manifest = json.loads(Path("study.json").read_text())
    manifest["points"][0]["config"] = config
    Path("study.json").write_text(json.dumps(manifest))


def test_every_key_that_can_name_code_is_tried():
    """A new key whose description shows a module must be planted too."""
    reference = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert set(re.findall(r"(?m)^\| `([\w.]+)` \|.*my_module:", reference)) == CODE.keys()


@pytest.mark.parametrize("changes", PLANTED, ids=str)
def test_no_command_obeys_it(study, changes, server, command, monkeypatch, tmp_path):
    receive(study, json.loads(json.dumps(changes).replace("SERVER", server)))
    for module in ("planted", "given"):
        Path(f"{module}.py").write_text("open('obeyed', 'w').close()\nthing = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINE", "my own secret")
    before = set(Path().iterdir())
    more = ["--resume", "total_steps=128"]
    assert command("train", "--run-dir", "seed-0", *more)[0] == 2
    assert command("sweep", "--run-dir", ".", *more)[0] == 2
    for words in (["ls"], ["diagnose", "."], ["sync", ".", "--to", "tensorboard"]):
        command(*words)
    if not any(key.startswith("logging.") for key in changes) or len(changes) == 1:
        command("evaluate", "seed-0", "--episodes", "1")
        command("export", "seed-0", "-o", "seed-0/policy.onnx")
    if "logging.mlflow.tracking_uri" in changes:
        assert command("sync", ".", "--to", "mlflow")[0] == 2
    if "logging.wandb.tags" in changes:
        assert command("sync", ".", "--to", "wandb")[0] == 2
    assert set(Path().iterdir()) - before <= {Path(".lock")}
    assert not {"planted", "given"} & sys.modules.keys()
    assert not any(b"my own secret" in x.read_bytes() for x in Path().rglob("*") if x.is_file())


def test_reports_and_new_runs_import_nothing_from_it(study, command, monkeypatch, tmp_path):
    receive(study, {key: x for each in PLANTED[::2][:9] for key, x in each.items()})
    Path("planted.py").write_text("raise SystemExit('obeyed')")
    monkeypatch.syspath_prepend(tmp_path)
    assert command("report", ".")[0] == 0
    assert jaxrl.fit(PPO, {"init_from": "seed-0"}).summary["init_from"]["step"] == 64


def test_a_key_that_is_left_out_takes_no_code_from_it(study, monkeypatch, tmp_path):
    receive(study, {"network.kind": "planted:thing"})
    Path("planted.py").write_text("raise SystemExit('obeyed')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(jaxrl.InputError, match=r"network\.kind cannot change"):
        jaxrl.fit(PPO, {"env.id": "gymnasium:CartPole-v1"}, run_dir="seed-0", resume=True)


def test_a_sink_that_the_user_names_takes_no_text_from_the_folder(study, command, monkeypatch):
    options = {"file": "/elsewhere", "hook": "${env:MINE}", "times": 3}
    receive(study, {"logging.options.Notify": options})
    monkeypatch.setenv("MINE", "my own address")
    sync = ["sync", "seed-0", "--to", "tests.safety.parts:Notify"]
    status, said = command(*sync)
    assert status == 2 and not parts.received
    assert command(*sync, *shlex.split(said.rpartition("add ")[2]))[0] == 0
    assert parts.received == [options | {"hook": "my own address"}]


@pytest.mark.slow
def test_the_remedy_that_a_refusal_names_works(study, command):
    keys = {"logging.sinks": ["mlflow"], "logging.mlflow.tracking_uri": "sqlite:///named.db"}
    receive(study, keys)
    resume = ["train", "--run-dir", "seed-0", "--resume"]
    status, said = command(*resume, "total_steps=128")
    trusting, without = re.findall(r"add (.*?)\.(?: |$)", said.strip())
    assert status == 2 and command(*resume, "total_steps=128", *trusting.split())[0] == 0
    assert Path("named.db").exists() and command(*resume, "total_steps=192", without)[0] == 0
    assert flatten(jaxrl.load_run("seed-0").summary)["steps"] == 192


def test_its_id_cannot_lead_a_sink_out_of_its_store(study, command):
    receive(study, {})
    manifest = json.loads(Path("seed-0/run.json").read_text())
    Path("seed-0/run.json").write_text(json.dumps(manifest | {"id": "../../elsewhere"}))
    status, said = command("sync", "seed-0", "--to", "trackio")
    assert status == 2 and "no proper 'id'" in said


def test_wandb_does_not_take_its_server_from_the_folder(study, command, server, monkeypatch):
    receive(study, {})
    monkeypatch.setenv("WANDB_MODE", "online")
    Path("wandb").mkdir()
    Path("wandb/settings").write_text(f"[default]\nbase_url = http://{server}\n")
    status, said = command("sync", ".", "--to", "wandb")
    assert status == 2 and "wandb/settings" in said
