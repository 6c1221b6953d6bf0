import pytest

from jaxrl.config.loading import load_config
from jaxrl.config.parsing import parse_grid, parse_overrides
from jaxrl.support.errors import InputError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 0.0003),
        ("1_000", 1000),
        ("null", None),
        ("False", False),
        ("[64, 1e3]", [64, 1000]),
        ("(64,64)", [64, 64]),
        ("[console,my_module:Sink]", ["console", "my_module:Sink"]),
        ("{g: 1}", {"g": 1}),
        ("'12'", "12"),
        ("a=b: #c", "a=b: #c"),
    ],
)
def test_values(text, value):
    assert parse_overrides([f"a.b={text}"]) == {"a.b": value}


@pytest.mark.parametrize("parse", [parse_overrides, parse_grid])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed"], "key=value"),
        (["seed=1", "seed=2"], "duplicate key seed"),
        (["env={id: a, id: b}"], "duplicate key env.id"),
        (["network.hidden=[64,"], "value of network.hidden"),
    ],
)
def test_refusals(parse, arguments, message):
    with pytest.raises(InputError, match=message):
        parse(arguments)


def test_a_grid_splits_at_top_level_commas():
    grid = parse_grid(["a=1,2", "b=[1,2],[3]", "c='x,y',it's,z", "d={p: 1, q: 2}"])
    assert grid == {
        "a": [1, 2],
        "b": [[1, 2], [3]],
        "c": ["x,y", "it's", "z"],
        "d": [{"p": 1, "q": 2}],
    }
    with pytest.raises(InputError, match="comma with no value"):
        parse_grid(["a=1,"])


def test_none_is_null_or_a_choice_as_the_key_has_it():
    arguments = ["stop_at_return=none", "algorithm.baseline=None", "network.activation=ReLU"]
    config = load_config(
        {"stop_at_return": 1, "algorithm.name": "reinforce"}, parse_overrides(arguments)
    )
    assert config.stop_at_return is None
    assert (config.algorithm.baseline, config.network.activation) == ("none", "relu")
