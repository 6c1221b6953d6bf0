"""An environment's arguments keep their types, from Python to a stored config and back."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxrl.config.loading import flatten, load_config, parse_overrides
from jaxrl.config.writing import to_plain, to_yaml
from jaxrl.errors import InputError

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


def test_files_the_command_line_and_gymnax_are_read_without_types(tmp_path):
    (tmp_path / "a.yaml").write_text('env.params: {n: "7203", by: {0: 1, a.b: 2}, at: [1, "2"]}')
    expected = {"n": 7203, "by": {"0": 1, "a": {"b": 2}}, "at": [1, 2]}
    typed = ['env.params.n="7203"', "env.params.by={0: 1, a.b: 2}", 'env.params.at=(1,"2")']
    python = {"n": "7203", "by": {0: 1, "a.b": 2}, "at": (np.int64(1), "2")}
    assert load_config(tmp_path / "a.yaml", GYMNASIUM).env.params == expected
    assert load_config(GYMNASIUM, parse_overrides(typed)).env.params == expected
    assert load_config({"env": {"id": "CartPole-v1", "params": python}}).env.params == expected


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
