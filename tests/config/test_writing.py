import json
import re

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jaxrl.config.loading import load_config, to_plain, to_yaml
from jaxrl.config.parsing import dump_yaml, read_stored
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import redact

AWKWARD = st.sampled_from(["no", "null", "None", "a: b", "a #b", "007", "inf", "😀\t", "\xa0", ""])
TEXT = st.text().filter(lambda text: "${" not in text)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | AWKWARD,
    lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner),
    max_leaves=6,
)


@settings(phases=[Phase.generate])  # Shrinking a failure takes minutes.
@given(value=VALUES, text=AWKWARD, algorithm=st.sampled_from(["reinforce", "ppo", "pqn"]))
def test_yaml_and_json_load_back_equal(tmp_path_factory, value, text, algorithm):
    config = load_config({"env.params.x": value, "env.id": text, "algorithm.name": algorithm})
    path = tmp_path_factory.getbasetemp() / "written"
    for content in to_yaml(config), json.dumps(to_plain(config), allow_nan=False):
        path.write_text(content, encoding="utf-8")
        assert load_config(path) == config
    assert yaml.safe_load(to_yaml(config)) == to_plain(config)
    path.write_text(to_yaml(config), encoding="utf-8")
    assert read_stored(path) == to_plain(config)


def test_a_stored_file_is_read_as_yaml_1_2(tmp_path):
    """Released Loggers left such words unquoted, and wrote null as nothing."""
    path = tmp_path / "config.yaml"
    path.write_text("words: [no, None, inf, 1:30]\nrate: 1e-05\nn: 010\nempty:\n'<<': true\n")
    words = ["no", "None", "inf", "1:30"]
    assert read_stored(path) == {"words": words, "rate": 1e-5, "n": 10, "empty": None, "<<": True}


def test_a_stored_file_may_be_large_but_not_through_aliases(tmp_path):
    path, config = tmp_path / "config.yaml", {"ids": list(range(20_000))}
    path.write_text(dump_yaml(config))
    assert read_stored(path) == config
    path.write_text(f"a: &a {[0] * 200}\nb: [{'*a, ' * 200}]")
    with pytest.raises(InputError, match=r"line 2: .* aliases"):
        read_stored(path)


def test_no_secret_is_stored():
    params = {
        "api_key": "hunter2",
        "WANDB_API_KEY": "hunter2",
        "db": [{"password": 1234, "accessToken": "hunter2", "port": 1}],
        "headers": {"Authorization": "Basic hunter2"},
        "hf_token": "hunter2",
        "url": "postgresql://me:hun/t@er2@db.example/runs?sslmode=on&password=hunter2",
    }
    config = load_config({"env.params": params})
    stored = json.loads(re.sub(r"\$\{left_out:\w{4}\}", "?", json.dumps(to_plain(config))))
    assert stored["env"]["params"] == dict.fromkeys(params, "?") | {
        "db": [{"password": "?", "accessToken": "?", "port": 1}],
        "headers": {"Authorization": "?"},
    }
    assert "hun" not in to_yaml(config)


def test_innocent_keys_are_stored():
    params = {"num_tokens": 5, "key_reward": 1.0, "key": "gold", "door_key": "red", "secret": [1]}
    params |= {"eos_token": "</s>", "token": 3, "url": "http://db.example:5000/a@b"}
    params |= {"observation_key": "achieved_goal", "quote_token": "ETH", "row": "S00010001000100G0"}
    params |= {
        "commit": "ff4f569a0b1c2d3e4f5a6b7c8d9e0f1a2b3c4d5e",
        "data": "https://a.example/x.csv",
    }
    assert to_plain(load_config({"env.params": params}))["env"]["params"] == params


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("env.params.password=two words", "env.params.password=***"),
        ("train env.params.api_key=abc seed=1", "train env.params.api_key=*** seed=1"),
        ("--api-key abc --resume", "--api-key *** --resume"),
        ('env.params={"token": "a b", n: 1}', 'env.params={"token": ***, n: 1}'),
        ("cannot reach https://abc@host.example/x", "cannot reach https://host.example/x"),
        ("https://host.example/?sig=abc&n=1", "https://host.example/?sig=***&n=1"),
        ("got hf_" + "a" * 34, "got ***"),
        ("env.params.num_tokens=5 env.params.key_reward=1", None),
        ("sqlite:///runs/me@home.db", None),
    ],
)
def test_redact(text, redacted):
    assert redact(text) == (redacted or text)


@pytest.mark.parametrize(
    "content",
    ["api_key: hunter2", "seed: https://me:hunter2@db.example", "env: {password: hunter2 ]"],
)
def test_errors_do_not_repeat_secrets(tmp_path, content):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError) as error:
        load_config(tmp_path / "a.yaml")
    assert "hunter2" not in str(error.value)
