import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from jaxrl.config.loading import config_name, load_config
from jaxrl.config.parsing import parse_overrides
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Layer
from jaxrl.support.errors import InputError

CLEAN = """\
# Température
total_steps: 1000000
algorithm:
  learning_rate: 0.0003
env:
  params: {gravity: 9.5}
network:
  hidden: [32]
"""
VALUES = {
    "total_steps": 1_000_000,
    "algorithm": {"name": "ppo", "learning_rate": 0.0003},
    "env": {"params": {"gravity": 9.5}},
    "network": {"hidden": [32]},
}


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None):
        path = tmp_path / "my.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "exponents": CLEAN.replace("1000000", "1e6").replace("0.0003", "3e-4"),
    "underscores": CLEAN.replace("1000000", "1_000_000"),
    "quoted": CLEAN.replace("1000000", '"1e6"').replace("9.5", "'9.5'").replace("32", '"32"'),
    "lone value": CLEAN.replace("[32]", "32"),
    "dotted": CLEAN.replace("network:\n  hidden", "network.hidden"),
    "empty blocks": CLEAN + "logging:\nmonitor: {}\n",
    "document markers": f"---\n{CLEAN}---\n",
    "merge": CLEAN.replace("{gravity: 9.5}", "{<<: {gravity: 1}, gravity: 9.5}"),
    "python tuple": CLEAN.replace("[32]", "!!python/tuple [32]"),
    "json with comments": "// Mine: fast\n" + json.dumps(VALUES),
    "json": json.dumps(VALUES, separators=(",", ":")),
    "json with tabs": json.dumps(VALUES, indent="\t"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(load, form):
    assert load(SAVED_AS[form]) == Config.model_validate(VALUES)


@pytest.mark.parametrize(
    "content", ["", "# nothing\n", "algorithm:\n", "algorithm.name:", "env: {params: }"]
)
def test_nothing_is_the_defaults(load, content):
    assert load(content) == Config()


def test_an_empty_file_is_pointed_out(load, capsys):
    load("")
    assert "my.yml is empty" in capsys.readouterr().err


def test_words_in_free_parameters(load):
    config = load('env.params: {slippery: no, mode: "off", id: "007", time: 1:30, n: 010}')
    assert config.env.params == {
        "slippery": False,
        "mode": "off",
        "id": "007",
        "time": "1:30",
        "n": 10,
    }


BOMB = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 20)
)
REFUSALS = [
    ("seed: 1\nnum_observer: 2", "line 2: unknown key 'num_observer'. .* 'num_observers'"),
    ("algorithm:\n  gama: 1", "line 2: unknown key 'algorithm.gama'. Did you mean 'gamma'"),
    ("gamma: 1", "Did you mean 'algorithm.gamma'"),
    ("lr: 1", "Did you mean 'algorithm.learning_rate'"),
    ("n_envs: 8", "Did you mean 'num_observers'"),
    ("algorithm: {name: ppo, total_timesteps: 8}", "Did you mean 'total_steps'"),
    ("algorithm: {name: ppo, batch_size: 64}", "'algorithm.minibatches'. It is a count"),
    ("algorithm.name: sac\nbatch_size: 64", "Did you mean 'algorithm.batch_size'"),
    ("algorithm: {name: ppo, n_steps: 8}", "Did you mean 'algorithm.rollout_steps'"),
    ("algorithm: {name: sac, ent_coef: 1}", "Did you mean 'algorithm.temperature'"),
    (
        "clip_coef: 0.1\nalgorithm.name: reinforce",
        "'algorithm.clip'. It does not apply to reinforce",
    ),
    ("algorithm: {name: ppo, clip_vloss: true}", "never clips the value loss"),
    ("env:\n  seed: 1", "line 2: .* Did you mean 'seed'"),
    ("algorithm: {name: reinforce, clip: 0.1}", "belongs to ppo, and algorithm.name is reinforce"),
    ("algorithm:\n  name: pppo", "line 2: algorithm.name.* Did you mean 'ppo'"),
    ("algorithm: ppo", "such as algorithm.name"),
    ("network: {activation: rleu}", "network.activation.* Did you mean 'relu'"),
    ("algorithm:\n  name: ppo\n  gamma: 1.5", "line 3: algorithm.gamma: .* 1, but got 1.5"),
    (
        "algorithm:\n  name: reinforce\n  rollout_steps: 5",
        "line 1: algorithm: .* needs baseline: value",
    ),
    ("seed: true", "line 1: seed: expected a number, but got true"),
    ("seed: 1.5", "seed: expected a whole number"),
    ("seed: '1e999999999'", "line 1: seed"),
    ("total_steps: 500,000", "without commas"),
    ("devices: many", "devices: expected a number or 'all'"),
    ("network:\n  hidden: [4, 0]", "line 2: network.hidden: .* but got 0"),
    ("logging.sinks: console,wandb", r"\[console,wandb\]"),
    ("stop_at_return: .nan", "line 1: stop_at_return is NaN"),
    ("stop_at_return: .inf", "line 1: stop_at_return: expected a finite"),
    ("env:\n  params:\n    g: [1, .nan]", "line 3: env.params.g.1 is NaN"),
    ("env.params.g: 'NaN'", "line 1: env.params.g is NaN"),
    ('{"env": {\n"params": {"g": NaN}}}', "line 2: env.params.g is NaN"),
    ("seed: 1\n\nseed: 2", "line 3: duplicate key seed, first on line 1"),
    ('{"env": {"id": "a",\n"id": "b"}}', "line 2: duplicate key env.id"),
    ("env: {id: a}\nenv.id: b", "line 2: duplicate key env.id"),
    ("seed: 1\nenv: {id: a\ndevices: 1", "line 3: broken YAML.* line 2"),
    ("env:\n\tid: a", "line 2: .* not tabs"),
    ("seed: 1\n\x00\x01", "line 2: broken YAML"),
    ("seed: 1\n---\nseed: 2", "line 2: a config is one document"),
    ("- seed", "expected `key: value` lines"),
    ("seed: !!python/object/apply:int ['1']", "line 1: the tag"),
    ("env: &a {params: *a}", "line 1: the alias"),
    ("seed: 1\nenv.id: é".encode("cp1252"), "line 2: save this file as UTF-8"),
    ("#" * 1_000_001, "over 1 MB"),
    (BOMB, "over 10,000 values"),
    ("seed: " + "[" * 100, "nested too deeply"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_bad_files_are_refused_by_name(load, content, message):
    with pytest.raises(InputError, match=rf"my\.yml.*{message}"):
        load(content)


def test_a_missing_file_gets_the_nearest(tmp_path):
    (tmp_path / "mine.yml").touch()
    with pytest.raises(InputError, match=r"Did you mean '.*mine\.yml'"):
        load_config(tmp_path / "mine.yaml")


def test_overrides_merge_and_leave_their_inputs_alone():
    source = {"env": {"params": {"a": 1}}, "network": {"hidden": [8, 8]}}
    before = json.dumps(source)
    config = load_config(source, {"env": {"params.b": 2}, "network.hidden": [4]})
    assert (config.env.params, config.network.hidden) == ({"a": 1, "b": 2}, (4,))
    assert json.dumps(source) == before
    assert load_config(config, {"env.params": None}).env.params == {}


def test_a_bad_override_is_not_blamed_on_the_file(load):
    with pytest.raises(InputError, match=r"^override: algorithm\.learning_rate"):
        load(CLEAN, parse_overrides(["algorithm.learning_rate=-1"]))


def test_numpy_values_become_plain():
    overrides = {"seed": np.int64(3), "network.hidden": np.array([4, 5])}
    config = load_config({}, overrides | {"env.params.g": np.float32(0.5)})
    assert (config.seed, config.network.hidden) == (3, (4, 5))
    assert json.dumps(config.env.params) == '{"g": 0.5}'


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.params.g": np.float32("nan")}, "is NaN"),
        ({"env.params.f": object()}, "cannot store"),
        ({"env.id": "a", "env": {"id": "b"}}, "duplicate key env.id"),
        ({"seed": np.True_}, "expected a number"),
        ({"seed.x": 1}, "seed: expected a whole number"),
    ],
)
def test_bad_python_overrides(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({}, overrides)


def test_a_mapping_that_holds_itself_is_refused():
    params = {}
    params["again"] = params
    with pytest.raises(InputError, match="nested"):
        load_config({"env.params": params})


@pytest.mark.parametrize("prepare", [dict, load_config])
def test_another_algorithm_keeps_only_the_discount_and_says_so(prepare, capsys):
    block = {"name": "reinforce", "gamma": 0.9, "learning_rate": 0.02, "baseline": "none"}
    config = load_config(
        prepare({"algorithm": block}), {"algorithm.name": "ppo", "algorithm.epochs": 7}
    )
    assert config == load_config({"algorithm": {"name": "ppo", "gamma": 0.9, "epochs": 7}})
    assert "reinforce: learning_rate=0.02, baseline=none." in capsys.readouterr().err


@pytest.mark.parametrize("block", [{"name": "ppo"}, {}])
def test_keys_not_meant_for_another_algorithm_stay(block, capsys):
    source = {"algorithm": block | {"learning_rate": 0.02}}
    assert load_config(source, {"algorithm.name": "ppo"}).algorithm.learning_rate == 0.02
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("source", "name"),
    [("cartpole", "cartpole"), ("a/my run*.yaml", "my-run"), ("..", "run"), ({}, "run")],
)
def test_config_name(source, name):
    assert config_name(source) == name


@pytest.mark.parametrize("release", ["version_1", "version_1_encoding"])
def test_a_config_is_taken_for_an_old_runs_only_if_it_lists_every_key(release):
    """An old run's keys were not the user's choice, and how it read its environment is dropped."""
    stored = min((Path(__file__).parents[1] / "stored" / release).glob("*/run/config.yaml"))
    keys = yaml.safe_load(stored.read_text())
    config = load_config(keys)
    assert (config.layer("network"), config.encoding) == (Layer.INHERITED, Config().encoding)
    keys.pop("encoding", None)
    del keys["monitor"]["flush_interval"]
    assert load_config(keys).layer("network") == Layer.CONFIG


def test_flatten():
    assert flatten({"a": {"b": [{"c": 1}], "d": {}}, "e": None}) == {"a.b": [{"c": 1}], "e": None}


def test_loading_imports_nothing_heavy():
    program = (
        "import sys, jaxrl.config.loading as loading;"
        "loading.load_config({}); print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_config_from_hydra_is_read_as_the_lists_and_mappings_that_it_is(tmp_path):
    from omegaconf import OmegaConf

    import jaxrl

    plain = {"network": {"hidden": [3, 4]}, "env": {"params": {"sizes": [[1], [2]]}}}
    assert load_config(OmegaConf.create(plain)) == load_config(plain)
    assert load_config({}, OmegaConf.create(plain)) == load_config(plain)
    with jaxrl.Logger(tmp_path, config=OmegaConf.create(plain), sinks=[]):
        pass
    assert jaxrl.load_run(tmp_path).config == plain
