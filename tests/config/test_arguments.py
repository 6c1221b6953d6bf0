"""An environment's arguments keep their types, from Python to a stored config and back."""

import collections
import json
import tracemalloc
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxrl.config.loading import load_config, to_plain, to_yaml
from jaxrl.config.parsing import parse_overrides
from jaxrl.config.raw import flatten
from jaxrl.config.secrets import reveal
from jaxrl.support.errors import InputError

GYMNASIUM = {"env.id": "gymnasium:Shop-v0"}
TEXT = st.sampled_from(["7203", "1e3", "0110", "true", "inf", "nan", "BRK.B", "<<", "", "a"])
NUMBERS = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(allow_nan=False)
KEYS = NUMBERS | TEXT | st.tuples(st.integers(0, 3), TEXT)
ARRAYS = arrays.arrays(
    st.sampled_from(["f4", "f8", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, max_side=2)
)
OTHERS = st.sampled_from([range(1, 9, 2), Path("a/b.csv"), np.float32(0.1), np.array(["x", "12"])])
VALUES = st.recursive(
    KEYS | ARRAYS | OTHERS | st.sets(st.integers(0, 5)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(phases=[Phase.generate])
@given(value=VALUES)
def test_a_value_arrives_as_given_also_from_a_stored_config(tmp_path_factory, value):
    keys = {
        "env": {"params": {"x": value}, "wrappers": [{"a.b:C": {"x": value}}]},
        "evaluation": {"scenarios": {"storm": {"x": value}}},
    }
    config, path = load_config(GYMNASIUM, keys), tmp_path_factory.getbasetemp() / "typed"
    path.write_text(to_yaml(config), encoding="utf-8")
    sources = (
        config,
        path,
        yaml.safe_load(to_yaml(config)),
        json.loads(json.dumps(to_plain(config))),
    )
    for loaded in (*map(load_config, sources), load_config(GYMNASIUM, flatten(keys))):
        holders = loaded.env.params, loaded.env.named_wrappers()[0][1]
        for holder in (*holders, loaded.evaluation.scenarios["storm"]):
            assert repr(holder["x"]) == repr(value)


def test_files_and_the_command_line_have_few_types_and_gymnaxs_own_take_numbers(tmp_path):
    (tmp_path / "a.yaml").write_text('env.params: {n: "7203", by: {0: 1, a.b: 2}, at: [1, "2"]}')
    expected = {"n": "7203", "by": {"0": 1, "a": {"b": 2}}, "at": [1, "2"]}
    typed = ['env.params.n="7203"', "env.params.by={0: 1, a.b: 2}", 'env.params.at=(1,"2")']
    python = {"n": "7203", "by": {0: 1, "a.b": 2}, "at": (np.int64(1), "2")}
    assert load_config(tmp_path / "a.yaml", GYMNASIUM).env.params == expected
    assert load_config(GYMNASIUM, parse_overrides(typed)).env.params == expected
    expected |= {"n": 7203, "at": [1, 2]}
    assert load_config({"env": {"id": "CartPole-v1", "params": python}}).env.params == expected


@pytest.mark.parametrize("text", ["2024.10", "2024_01", "12e3", "1000", "inf", "nan", "true"])
def test_quoted_text_stays_text_where_no_number_is_wanted(tmp_path, text):
    block = {"x": text, "rows": [text], "n": 1e6}
    keys = {
        "total_steps": "1000",
        "env.params": block,
        "env.wrappers": [{"a:B": block}],
        "evaluation.scenarios.storm": block,
        "logging.options.mine": block,
    }
    spelt = {key: json.dumps(x).replace("1000000.0", "1e6") for key, x in keys.items()}
    (tmp_path / "a.json").write_text(json.dumps(keys))
    (tmp_path / "a.yaml").write_text("".join(f"{key}: {x}\n" for key, x in spelt.items()))
    typed = parse_overrides(f"{key}={x}" for key, x in spelt.items())
    assert load_config(keys, {"env.id": "RegisteredWithGymnax-v0"}).env.params == block
    for source in keys, tmp_path / "a.json", tmp_path / "a.yaml", typed:
        config = load_config(source, GYMNASIUM)
        assert config.total_steps == 1000
        assert config.env.params == config.env.named_wrappers()[0][1] == block
        assert config.evaluation.scenarios["storm"] == config.logging.options["mine"] == block


def test_a_users_algorithm_keeps_its_text_and_its_infinity(tmp_path):
    keys = {"name": "mine:Mine", "data": "2024.10", "word": "inf", "cap": {"low": -np.inf}}
    (tmp_path / "a.yaml").write_text(to_yaml(load_config({"algorithm": keys}, imports=False)))
    assert dict(load_config(tmp_path / "a.yaml", imports=False).algorithm).items() >= keys.items()


@pytest.mark.parametrize("text", ["${env.params.fees}", "${oc.env:HOME}", "a/${env:A}/${.b}"])
@pytest.mark.parametrize(
    "key",
    ["label", "seed", "env.params.x", "evaluation.scenarios.storm.x", "logging.options.mine.x"],
)
def test_an_interpolation_that_nothing_resolves_is_refused(tmp_path, monkeypatch, key, text):
    monkeypatch.setenv("A", "1")
    (tmp_path / "a.yaml").write_text(f"total_steps: 1\n{key}: {text}")
    with pytest.raises(InputError, match=f"line 2: {key} has a .* not resolve"):
        load_config(tmp_path / "a.yaml")
    with pytest.raises(InputError, match=f"override: {key} has a"):
        load_config(load_config({}), parse_overrides([f"{key}={text}"]))
    load_config(tmp_path / "a.yaml", {key: 3})  # It does no harm once it is replaced.


def test_an_interpolation_is_found_at_any_depth_and_can_be_escaped():
    with pytest.raises(InputError, match=r"env.wrappers.0.a:B.x.1.y.0 has a"):
        load_config(GYMNASIUM, {"env.wrappers": [{"a:B": {"x": (1, {"y": {"${z}"}})}}]})
    config = load_config(GYMNASIUM, {"env.params": {"x": "$${y} $5", "password": "hunter2$${"}})
    assert reveal(config.env.params, "env.params") == {"x": "${y} $5", "password": "hunter2${"}
    assert "hunter2" not in to_yaml(config)


def test_an_override_changes_one_key_of_a_dict_whatever_its_type():
    source = GYMNASIUM | {"env.params.prices": {0: 1.5, 1: 4.0}}
    config = load_config(source, parse_overrides(["env.params.prices.1=5"]))
    assert config.env.params == {"prices": {0: 1.5, 1: 5}}


def test_no_tag_hides_a_secret():
    params = {"db": {"db.password": "hunter2", 1: ({"api_key": "12345"},)}, "secret": (1, 2)}
    text = to_yaml(load_config(GYMNASIUM, {"env.params": params}))
    assert "hunter2" not in text and "12345" not in text and "secret" in text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env.params.x": [collections.namedtuple("Cell", "a")(1)]}, "x.0 holds a Cell, which"),
        ({"env.params.x": (print,)}, "cannot store.* pass a function"),
        ({"env.params.x": np.zeros(20_000)}, "over 10,000 values"),
        ({"env.params.x": {"py:numpy": {"dtype": "U999999999"}}}, "x cannot be read"),
        ({"env.params.x": 16**5000}, "x is too large a number"),
        ({"seed": 16**5000}, "seed is too large a number"),
        ({"env.wrappers": ["TimeLimit"]}, "env.wrappers: expected my_module:Name"),
        ({"evaluation.scenarios": {"a/b": {}}}, "a scenario's name"),
        ({"evaluation": {"scenarios": {"storm": {}}, "best_by": "strom"}}, "Did you mean 'storm'"),
        ({"network": {"channels": [8], "kernels": [3, 3]}}, "one entry for each layer"),
        ({"encoding.scales": [2]}, "env.image_scale"),
    ],
)
def test_what_cannot_be_kept_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_config(GYMNASIUM, keys)


# Large enough to show in the memory if it is built, and small enough to do no harm.
MANY = 3_000_000
RANGE = {"py:range": [0, MANY]}


def array(dtype, shape, values):
    return {"py:numpy": {"dtype": dtype, "shape": shape, "values": values}}


HUGE = {
    "range": RANGE,
    "range past len": {"py:range": [0, 10**30]},
    "falling range": {"py:range": [MANY, 0, -1]},
    "many ranges": [{"py:range": [0, 9000]}] * 300,
    "many tuples": {"py:tuple": [{"py:tuple": {"py:range": [0, 9000]}}] * 300},
    "tuple": {"py:tuple": RANGE},
    "set": {"py:set": RANGE},
    "nested": [{"a": {"py:tuple": [{"py:frozenset": RANGE}]}}],
    "letters": {"py:tuple": "a" * 900_000},
    "array": array("int64", [MANY], RANGE),
    "empty rows": array("int8", [MANY, 0], []),
    "padded text": array("str", [1000], ["a" * 9000] + ["a"] * 999),
    "repeated text": ["a" * 9000] * 1000,
    "key": {"py:" + json.dumps({"py:tuple": RANGE}): 1},
    "key in a tuple": {"py:tuple": [{"py:" + json.dumps({"py:tuple": RANGE}): 1}]},
    "Python range": range(MANY),
    "Python key": {range(MANY): 1},
    "Python array": np.broadcast_to(0.5, MANY),
    "Python empty rows": np.zeros((MANY, 0)),
    "Python tuples": reduce(lambda inner, _: (inner,) * 10, range(6), 0.5),
}


@pytest.mark.parametrize("name", HUGE)
@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("env.params.x", lambda x: {"env.params.x": x}),
        ("env.params.x", lambda x: GYMNASIUM | {"env.params.x": x}),
        ("env.wrappers", lambda x: GYMNASIUM | {"env.wrappers": [{"a:B": {"x": x}}]}),
        ("scenarios.storm.x", lambda x: {"evaluation.scenarios.storm.x": x}),
    ],
    ids=["gymnax", "gymnasium", "wrapper", "scenario"],
)
def test_what_stands_for_a_huge_value_is_refused_unbuilt(key, place, name):
    assert_refused_unbuilt(place(HUGE[name]), f"{key}.* over 1[0,]+ (values|characters)")


@pytest.mark.parametrize("key", ["network.hidden", "logging.options.mine.x"])
@pytest.mark.parametrize("name", ["Python range", "Python array", "Python empty rows"])
def test_so_is_one_for_a_key_of_ours(key, name):
    assert_refused_unbuilt({key: HUGE[name]}, f"{key} takes the config to over 10,000 values")


def test_a_key_of_many_dots_is_refused_unbuilt(tmp_path):
    (tmp_path / "a.yaml").write_text(f"? env.params{'.a' * 3000}\n: 1")
    assert_refused_unbuilt(tmp_path / "a.yaml", "nested over 20 levels")


def assert_refused_unbuilt(source, message):
    load_config({})  # The first call builds the schema.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            load_config(source)
        assert tracemalloc.get_traced_memory()[1] < MANY
    finally:
        tracemalloc.stop()


def test_values_within_the_limit_are_kept():
    params = {"seeds": (range(9000),), "table": np.ones((90, 100)), "names": np.array(["a"] * 500)}
    config = load_config(load_config(GYMNASIUM, {"env.params": params}))
    np.testing.assert_equal(config.env.params, params)
