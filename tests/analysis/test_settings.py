"""Real runs are grouped by what they trained with."""

from pathlib import Path

import flax.linen as nn
import pytest
import yaml

import jaxrl
from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.tables import problems
from jaxrl.config.raw import flatten
from tests.analysis.report.made_runs import make_run
from tests.small_runs import REINFORCE

STORED = Path(__file__).parents[1] / "stored"


def groups_of(*paths):
    return group_runs([read_run(path) for path in paths])


def torso(activation):
    class Torso(nn.Module):
        width: int

        @nn.compact
        def __call__(self, observations, train):
            return activation(nn.Dense(self.width)(observations))

    return Torso


@pytest.mark.slow
def test_a_network_is_told_by_its_fields_and_its_code(tmp_path):
    def trained(name, network, **changes):
        config = REINFORCE | {"total_steps": 1, "network": {}} | changes
        return jaxrl.fit(config, network=network, run_dir=tmp_path / name, resume=True).path

    first, wider = trained("a", torso(nn.tanh)(4)), trained("b", torso(nn.tanh)(5))
    groups = groups_of(first, wider, trained("c", torso(nn.tanh)(4), seed=1))
    assert [(group.label, len(group.runs)) for group in groups] == [("width=4", 2), ("width=5", 1)]
    assert [jaxrl.load_run(tmp_path / name).config.seed for name in "aca"] == [0, 1, 0]
    trained("c", torso(nn.relu)(4), seed=1, total_steps=200, label="edited")
    changes = jaxrl.load_run(tmp_path / "c").summary["changes"]
    assert {change["key"] for change in changes} == {"label", "total_steps", "code.network"}


def trained_again(old, run_dir):
    config = flatten(yaml.safe_load((old / "config.yaml").read_text()))
    unset = ("encoding.", "network.channels", "network.initial_std", "network.memory")
    config = {key: value for key, value in config.items() if not key.startswith(unset)}
    return jaxrl.fit(config, {"seed": 5, "monitor.enabled": False}, run_dir=run_dir).path


@pytest.mark.parametrize("name", ["dqn", "sac"])
@pytest.mark.slow
def test_a_run_of_the_last_release_joins_the_same_config_today(tmp_path, name):
    old = STORED / "version_1_encoding" / name / "run"
    groups = groups_of(old, trained_again(old, tmp_path))
    assert [len(group.runs) for group in groups] == [2] and not problems(groups)


@pytest.mark.parametrize("name", ["cartpole", "off_centre"])
@pytest.mark.slow
def test_a_run_with_the_old_encoding_is_a_group_of_its_own(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(STORED)
    old = STORED / "version_1" / name / "run"
    groups = groups_of(old, trained_again(old, tmp_path))
    labels = {group.runs[0].path: group.label for group in groups}
    assert "encoding=old" in labels[old] and "encoding=current" in labels[tmp_path]
    (note,) = problems(groups)
    assert f"{labels[old]} are a group of their own" in note
    assert not problems(groups_of(old))


def test_seeds_that_differ_in_a_convention_are_averaged_with_a_warning(tmp_path):
    conventions = [[], ["greedy_policy"], ["shared_critics"]]
    paths = [
        make_run(tmp_path / str(seed), seed, {"encoding.conventions": kept})
        for seed, kept in enumerate(conventions)
    ]
    assert not problems(groups_of(*paths[:2]))
    (group,) = groups_of(*paths)
    assert f"{paths[2]} keeps the convention shared_critics" in problems([group])[0]
