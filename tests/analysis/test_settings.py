"""Real runs are grouped by what they trained with."""

from pathlib import Path

import flax.linen as nn
import pytest
import yaml

import jaxrl
from jaxrl.analysis.report.grouping import group_runs
from jaxrl.analysis.report.notes import problems
from jaxrl.analysis.report.reading import read_run
from jaxrl.config.loading import flatten
from tests.small_runs import SMALL

STORED = Path(__file__).parents[1] / "stored" / "version_1"


def groups_of(*paths):
    return group_runs([read_run(path) for path in paths])


def torso(activation):
    class Torso(nn.Module):
        width: int

        @nn.compact
        def __call__(self, observations, train):
            return activation(nn.Dense(self.width)(observations))

    return Torso


def test_a_network_is_told_by_its_fields_and_its_code(tmp_path):
    def trained(name, network, **changes):
        config = SMALL | {"total_steps": 1, "network": {}} | changes
        return jaxrl.fit(config, network=network, run_dir=tmp_path / name, resume=True).path

    first, wider = trained("a", torso(nn.tanh)(4)), trained("b", torso(nn.tanh)(5))
    groups = groups_of(first, wider, trained("c", torso(nn.tanh)(4), seed=1))
    assert [(group.label, len(group.runs)) for group in groups] == [("width=4", 2), ("width=5", 1)]
    assert [jaxrl.load_run(tmp_path / name).config.seed for name in "aca"] == [0, 1, 0]
    trained("c", torso(nn.relu)(4), seed=1, total_steps=200, label="edited")
    changes = jaxrl.load_run(tmp_path / "c").summary["changes"]
    assert {change["key"] for change in changes} == {"label", "total_steps", "code.network"}


@pytest.mark.parametrize(("name", "count"), [("cartpole", 1), ("off_centre", 2)])
def test_a_released_run_joins_the_same_config_today_unless_it_misread(
    tmp_path, monkeypatch, name, count
):
    monkeypatch.syspath_prepend(STORED.parent)
    old = STORED / name / "run"
    config = flatten(yaml.safe_load((old / "config.yaml").read_text())) | {
        "seed": 5,
        "monitor.enabled": False,
    }
    for unset in ("network.channels", "network.initial_std", "network.memory"):
        del config[unset]
    groups = groups_of(old, jaxrl.fit(config, run_dir=tmp_path).path)
    assert len(groups) == count and not problems(groups)
