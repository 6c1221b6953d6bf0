import pytest

import jaxrl
from tests.small_runs import PPO, assert_identical

ENDLESS = {"total_steps": 10**12, "algorithm.schedule": "constant", "evaluation.episodes": 2}
ENDLESS |= {"logging.every_steps": None}


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", pytest.param("gymnasium:CartPole-v1", marks=pytest.mark.slow)]
)
def test_it_ends_evaluated_and_resumes_as_if_never_stopped(tmp_path, env_id):
    keys, episodes = ENDLESS | {"env.id": env_id, "max_seconds": 0.1}, []
    keys |= {"env.workers": 0} if "gymnasium" in env_id else {}

    def train(name, changes={}):  # noqa: B006
        place = {"run_dir": tmp_path / name, "resume": True}
        return jaxrl.fit(PPO, keys | changes, on_episode=episodes.append, **place)

    first = train("a").summary
    assert first["status"] == "finished" and first["out_of_time"]
    assert "final" in first["evaluation"]
    assert ("simulating" in first["time"]) == ("gymnasium" in env_id)
    second = train("a")
    assert second.checkpoints[-1] == second.summary["steps"] > first["steps"]
    assert len(episodes) == len(second.episodes)
    assert second.metrics["step"].nunique() == second.summary["updates"]

    budget = {"max_seconds": None, "total_steps": second.summary["steps"] + 64}
    resumed = train("a", budget)
    assert not resumed.summary["out_of_time"]
    assert_identical(resumed, train("whole", budget))
