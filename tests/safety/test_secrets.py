"""No secret is stored or sent, and leaving one out never changes the task."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import yaml

import jaxrl
from jaxrl.config.secrets import USERS_DATA, reveal, without_secrets
from jaxrl.runs import provenance
from jaxrl.support.redaction import scrub
from tests.safety import parts
from tests.small_runs import PPO

MARKED = b"PLANTED"
ROOT = Path(__file__).parents[2]
HERE = "tests.safety.parts"
BROKER = PPO | {"env": {"id": f"{HERE}:Broker", "workers": 0}, "total_steps": 128}
PARAMS = {
    "db_pass": "PLANTEDa",
    "openai_key": "PLANTED-b",
    "feed": "https://feed.invalid/data?appid=PLANTEDc",
    "hook": "https://hooks.invalid/T0/PLANTED0001d",
    "account": "PK7Q2PLANTED4TEST9X1Z",
    "nested": [{"password": "PLANTEDe"}],
    "copied": "PLANTED from a variable",
    "named": "${env:INNOCENT}",
    "within": "https://feed.invalid/${env:INNOCENT}/quote",
}
OPTIONS = {"anything": "PLANTEDf", "deep": {"list": ["PLANTEDg"]}, "named": "${env:INNOCENT}"}
EVERYWHERE = {
    "label": "${env:INNOCENT}",
    "env.params": PARAMS,
    "env.wrappers": [{f"{HERE}:signed": {"api_key": "PLANTEDh", "named": "${env:INNOCENT}"}}],
    "evaluation": {"episodes": 2, "scenarios": {"other": {"token": "PLANTEDi"}}},
    "algorithm": {"name": f"{HERE}:Remote", "server_password": "PLANTEDj"},
    "algorithm.login": "${env:INNOCENT}",
    "logging.options.Notify": OPTIONS,
}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("INNOCENT", "PLANTED in a variable")
    monkeypatch.setenv("BROKER_API_KEY", "PLANTED from a variable")


def leaks(folder=Path()):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [str(file) for file in files if MARKED in file.name.encode() + file.read_bytes()]


@pytest.mark.slow
def test_no_command_stores_or_sends_one(tmp_path):
    """In processes of their own, as their command lines are stored too."""
    work = tmp_path / "work"
    work.mkdir()
    stores = {name: str(work / name) for name in ("TRACKIO_DIR", "HOME", "XDG_CACHE_HOME")}

    def run(*words):
        variables = os.environ | stores | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, "-m", "jaxrl", *words], cwd=work, env=variables, capture_output=True
        )
        assert MARKED not in done.stdout + done.stderr
        return done.returncode

    (config := tmp_path / "config.json").write_text(json.dumps(BROKER))
    sinks = ["tensorboard", "wandb", "mlflow", "trackio", f"{HERE}:Notify"]
    keys = EVERYWHERE | {"logging.sinks": sinks, "env.params.quota": 24}
    settings = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    grid = "env.params.token=PLANTEDk,PLANTEDl"
    assert run("sweep", "--config", config, "--run-dir", "study", grid, *settings) == 1
    errors = [json.loads(file.read_text())["error"] for file in work.glob("study/*/*/run.json")]
    assert len(errors) == 2 and all("RuntimeError: 429 for ***" in error for error in errors)
    assert all(any(work.rglob(name)) for name in ("*.wandb", "mlflow.db", "jaxrl.db", "*.npz"))
    assert run("report", "study") == run("ls", "--json", "study") == 0
    assert leaks(work) == []


def test_the_code_gets_each_value_and_a_variable_is_read_again_by_later_commands(monkeypatch):
    keys = EVERYWHERE | {"logging.sinks": [f"{HERE}:Notify"]}
    run = jaxrl.fit(BROKER, keys, run_dir="run")
    value = os.environ["INNOCENT"]
    read = {"named": value, "within": f"https://feed.invalid/{value}/quote"}
    for expected in (
        PARAMS | read | {"token": "bitcoin"},
        PARAMS | read | {"token": "PLANTEDi"},
        OPTIONS | {"named": value},
        {"api_key": "PLANTEDh", "named": value},
        {"server_password": "PLANTEDj", "login": value},
    ):
        assert expected in parts.received
    assert run.config.env.params["named"] == "${env:INNOCENT}"
    monkeypatch.setenv("INNOCENT", "another value")
    assert run.evaluate(1).mean == -1  # The run that `fit` returns still has the other secrets.
    assert parts.received[-1]["named" if "named" in parts.received[-1] else "login"] != value
    monkeypatch.delenv("INNOCENT")
    with pytest.raises(jaxrl.InputError, match=r"env.params.named is read from .* INNOCENT"):
        run.evaluate(1)
    assert leaks() == []


def test_what_an_object_holds_and_what_its_errors_quote_is_not_stored():
    config = PPO | {"env.workers": 0}
    jaxrl.fit(config, {"total_steps": 64}, env=parts.Broker("PLANTED held"), run_dir="runs/a")
    for name, env in {
        "b": partial(parts.Broker, "PLANTED bound", 24),
        "c": lambda: parts.Broker(os.environ["BROKER_API_KEY"], 24),
        "f": lambda: parts.Broker("PLANTED made", 24, headers={"X-Sign": "PLANTED deep"}),
        "d": lambda: parts.Broker("https://feed.invalid/v2/PLANTED/quote", 24),
    }.items():
        with pytest.raises(jaxrl.TrainingError, match="429"):
            jaxrl.fit(config, env=env, run_dir=f"runs/{name}")
    with jaxrl.Logger("runs/e", config={"openai_key": "PLANTED-1", "env": parts.Broker()}) as log:
        log.log({"loss": 1}, 1)
    jaxrl.report("runs")
    assert leaks() == []


def test_a_later_command_asks_for_what_was_left_out(command):
    token = "env.params.token=ethereum-classic"
    jaxrl.fit(BROKER, {"env.params.token": "ethereum-classic"}, run_dir="run")
    resume = ["train", "--config", "run/config.yaml", "--run-dir", "run", "--resume"]
    for words in (
        ["evaluate", "run", "--allow-imports", "--episodes", "1"],
        ["export", "run", "--allow-imports", "-o", "policy.onnx"],
        [*resume, "total_steps=256"],
        ["train", "--config", "run/config.yaml", "--seeds", "0-1"],
    ):
        parts.received.clear()
        status, said = command(*words)
        assert status == 2 and "env.params.token was left out" in said and not parts.received
        assert command(*words, token)[0] == 0
        assert {each["token"] for each in parts.received} == {"ethereum-classic"}
    run = jaxrl.load_run("run")
    assert set(run.episodes["return"]) == {1}
    assert [change["key"] for change in run.summary["changes"]] == ["total_steps"]
    status, said = command(*resume, "total_steps=512", "env.params=null")
    assert status == 2 and "env.params.token cannot change" in said


def test_runs_that_differ_only_in_what_was_left_out_are_not_merged():
    grid = {"env.params.token": ["ethereum-classic", "bitcoin-cash"]}
    jaxrl.report(jaxrl.sweep(BROKER, {"evaluation.episodes": 1}, grid=grid))
    assert len(Path("report/table.csv").read_text().splitlines()) == 1 + 2


def test_a_variable_may_stand_for_a_number_or_a_name(monkeypatch):
    monkeypatch.setenv("TASK", "7")
    monkeypatch.setenv("ACTIVATION", "relu")
    keys = {"seed": "${env:TASK}", "network.activation": "${env:ACTIVATION}"}
    config = jaxrl.fit(BROKER, keys | {"env.params.text": "$${env:TASK}"}).config
    assert (config.seed, config.network.activation) == (7, "relu")
    assert parts.received[-1]["text"] == "${env:TASK}"
    with pytest.raises(jaxrl.InputError, match=r"env.params.text: write a variable as"):
        jaxrl.fit(BROKER, {"env.params.text": "${env:TASK,3}"})


@pytest.mark.parametrize(
    ("is_ours", "given", "stored"),
    [
        (True, "train --config a.yaml seed=3 'env.params.k=${env:K}' env.params.map=8x8", None),
        (True, "train 'logging.options={Mine: {room: x}}'", "train 'logging.options=***'"),
        (True, "train --env.params.api_key=x", "train '--env.params.api_key=***'"),
        (
            False,
            "--steps 1e6 --db x --rate=3 name=x x",
            "--steps 1e6 --db '***' --rate=3 'name=***' '***'",
        ),
        (False, "--password 1234", "--password '***'"),
    ],
)
def test_a_stored_command_keeps_only_what_is_known_to_be_harmless(
    monkeypatch, is_ours, given, stored
):
    monkeypatch.setattr("jaxrl.support.redaction.is_our_command", is_ours)
    words = shlex.split(given)
    assert provenance.stored_command(["python", "x", *words], len(words)) == (
        f"python x {stored or given}"
    )


def test_a_run_of_format_1_keeps_its_meaning_and_its_secrets_go_no_further(command):
    folder = shutil.copytree(ROOT / "tests/stored/version_1_encoding/dqn/run", Path("old"))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["env"] |= {"id": f"{HERE}:Broker", "params": {"text": "${env:INNOCENT}"}}
    config["logging"]["options"] = {"Notify": {"url": "PLANTEDa"}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    manifest = json.loads((folder / "run.json").read_text()) | {
        "command": "jaxrl train 'env.params.token=***' logging.options.Notify.url=PLANTEDa",
        "code": {"env": "3fa81c02", "env.account": "PLANTEDb"},
        "error": "RuntimeError: 429 for url: https://feed.invalid/PLANTEDc",
    }
    (folder / "run.json").write_text(json.dumps(manifest))
    status, said = command("evaluate", folder, "--allow-imports")
    assert status == 2 and "env.params.token was left out" in said
    command("evaluate", folder, "--allow-imports", "env.params.token=ETH")
    assert parts.received[0] == {"token": "ETH", "text": "${env:INNOCENT}"}
    assert command("sync", folder, "--to", "tensorboard")[0] == command("report", folder)[0] == 0
    assert sorted(leaks()) == ["old/config.yaml", "old/run.json"]


def test_an_error_may_quote_one_in_any_spelling(monkeypatch):
    value = 'plain/wo+rd"s=\nand more\n'
    monkeypatch.setenv("FEED", value)
    reveal("${env:FEED}", "env.params.feed")
    for spell in (repr, json.dumps, quote, quote_plus, str.strip, lambda text: repr(text.encode())):
        assert not re.search("plain|more", scrub(f"refused {spell(value)}"))


@pytest.mark.parametrize(
    "params",
    [
        {"appkey": "hush"},
        {"headers": [["Authorization", "Bearer hush"]]},
        {"command": ["sim", "--password", "hush"]},
        {"variables": [{"name": "DB_PASSWORD", "value": "hush"}]},
        {"source": "jdbc:oracle:thin:bob/hush@db"},
        {"source": "bob:hush@tcp(db:3306)/x"},
    ],
)
def test_one_that_is_named_by_what_stands_beside_it_is_left_out(params):
    innocent = {"items": ["key", "door"], "command": ["sim", "--seed", "3"]}
    assert "hush" not in json.dumps(without_secrets(params, USERS_DATA))
    assert without_secrets(innocent, USERS_DATA) == innocent
