"""Train on ALE's and EnvPool's vector environments, and compare with the same ones stepped by hand.

They are too large for CI. Run: pip install ale-py envpool && python scripts/try_vector_envs.py
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import envpool
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv

import jaxrl

COUNT = 4
QUIET = {"logging.sinks": [], "monitor.enabled": False, "network.hidden": [16]}
PPO = QUIET | {"algorithm": {"name": "ppo", "rollout_steps": 32, "epochs": 1}}
DQN = QUIET | {"algorithm": {"name": "dqn", "learning_starts": 200, "buffer_size": 2000}}
REINFORCE = QUIET | {"algorithm.name": "reinforce"}


def train(config: dict[str, Any], env: Any, **keys: Any) -> tuple[jaxrl.Run, dict[int, list[Any]]]:
    """The run, and each observer's steps in order."""
    steps = defaultdict(list)
    folder = tempfile.mkdtemp(prefix="jaxrl-vector-")
    run = jaxrl.fit(
        config, keys, env=env, run_dir=folder, on_step=lambda x: steps[x.observer].append(x)
    )
    assert run.summary["steps"] == sum(map(len, steps.values()))
    return run, steps


def replay(env: Any, start: Any, steps: dict[int, list[Any]], run: jaxrl.Run) -> int:
    """Give a next-step environment the run's actions. Returns how many episodes agreed."""
    queues = [list(steps[observer]) for observer in range(COUNT)]
    seen, resets, returns = start, np.zeros(COUNT, bool), np.zeros(COUNT)
    episodes = defaultdict(list)
    while any(queues):
        taken = [own.pop(0) if own and not resets[i] else None for i, own in enumerate(queues)]
        actions = np.array([step.action if step else 0 for step in taken])
        reached, rewards, terminated, truncated, _ = env.step(actions)
        resets = terminated | truncated
        for i, step in enumerate(taken):
            if step:
                assert np.array_equal(step.observation, seen[i])
                assert np.array_equal(step.next_observation, reached[i])
                assert (step.reward, step.terminated) == (rewards[i], terminated[i])
                assert (step.terminated or step.truncated) == resets[i]
                returns[i] += rewards[i]
                if resets[i]:
                    episodes[i].append(returns[i])
                    returns[i] = 0
        seen = reached.copy()
    logged = {i: own["return"].tolist() for i, own in run.episodes.groupby("observer")}
    assert logged == episodes
    return len(run.episodes)


def try_envpool() -> None:
    def make() -> Any:
        return envpool.make_gymnasium("CartPole-v1", num_envs=COUNT, seed=3, max_episode_steps=25)

    for name, config in {"ppo": PPO, "dqn": DQN}.items():
        keys = {"evaluation.episodes": 6, "evaluation.every_steps": 500}
        run, steps = train(config, make, total_steps=2000, **keys)
        by_hand = make()
        agreed = replay(by_hand, by_hand.reset()[0], steps, run)
        print(f"EnvPool, a function, {name}: {agreed} episodes are those played by hand.")
    for name, config in {"ppo": PPO, "reinforce": REINFORCE}.items():
        keys = {"evaluation.episodes": 6, "logging.info": ["elapsed_step"]}
        run, _ = train(config, make(), total_steps=2000, **keys)
        for column in ("return", "info/elapsed_step"):
            assert run.episodes[column].tolist() == run.episodes["length"].tolist()
        scores = run.evaluate(6, policy=lambda seen: int(seen[2] + seen[3] > 0))
        assert scores.returns.tolist() == [25] * 6
        print(f"EnvPool, an object, {name}: lengths are EnvPool's own, and a rule scores 25.")
    refused(lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), "batch_size")


class SeedNoting(AtariVectorEnv):
    """Notes the seed of the latest reset, from which the episodes can be played by hand."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.latest_seed = seed
        return super().reset(seed=seed, options=options)


def try_ale() -> None:
    options = {"max_num_frames_per_episode": 500, "reward_clipping": False, "num_threads": 2}
    options |= {"img_height": 24, "img_width": 24, "stack_num": 2}
    make = partial(SeedNoting, "space_invaders", COUNT, **options)
    for mode in ("NextStep", "SameStep"):
        env = make(autoreset_mode=mode)
        run, steps = train(PPO, env, total_steps=1536, **{"evaluation.episodes": 0})
        by_hand = make(autoreset_mode="NextStep")
        agreed = replay(by_hand, by_hand.reset(seed=env.latest_seed)[0], steps, run)
        assert run.episodes["return"].max() > 1
        assert run.evaluate(5).returns.tolist() == run.evaluate(5).returns.tolist()
        print(f"ALE, {mode}: {agreed} episodes are those played by hand, and scores repeat.")
    run, _ = train(REINFORCE, make, total_steps=400, **{"env.time_limit": 40})
    assert set(run.episodes["length"]) == {40}
    print("ALE, a function, reinforce: episodes end at env.time_limit.")
    refused(partial(make, batch_size=2), "batch_size")
    refused(make, "evaluation.every_steps", **{"evaluation.every_steps": 100})


def refused(make: Callable[[], Any], name: str, **keys: Any) -> None:
    try:
        train(PPO, make(), total_steps=128, **keys)
    except jaxrl.InputError as error:
        assert name in str(error), error
        print(f"Refused: {error}")
    else:
        raise AssertionError(f"{name} was not refused")


if __name__ == "__main__":
    gymnasium.logger.min_level = gymnasium.logger.ERROR  # EnvPool's spaces draw many warnings.
    try_envpool()
    try_ale()
