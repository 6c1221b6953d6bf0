"""python -m benchmarks.own_task KIND SEED [ENTRIES]: a user's script, with a brief `fit`."""

import sys
from typing import Any

import numpy as np

import jaxrl

FORCE, LIMIT = 0.1, 50


def observed(x: Any, entries: int) -> Any:
    """With `entries`, a dict of that many readings."""
    if not entries:
        return x
    readings = x * np.arange(entries, dtype="f4") / entries
    return {f"sensor_{index}": readings[index : index + 1] for index in range(entries)}


def in_gymnasium(entries: int) -> Any:
    import gymnasium

    box = gymnasium.spaces.Box(-9, 9, (1,))
    boxes = gymnasium.spaces.Dict({f"sensor_{index}": box for index in range(entries)})

    class Slide(gymnasium.Env):
        observation_space = boxes if entries else box
        action_space = gymnasium.spaces.Discrete(3)

        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            super().reset(seed=seed)
            self.time, self.x = 0, self.np_random.uniform(-1, 1)
            return observed(np.float32([self.x]), entries), {}

        def step(self, action: Any) -> Any:
            self.time, self.x = self.time + 1, self.x + FORCE * (action - 1)
            return (
                observed(np.float32([self.x]), entries),
                -abs(self.x),
                False,
                self.time == LIMIT,
                {},
            )

    return Slide


def in_gymnax(entries: int) -> Any:
    import jax
    from flax import struct
    from gymnax.environments import environment, spaces

    @struct.dataclass
    class State(environment.EnvState):
        x: jax.Array

    class Slide(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=LIMIT)

        def reset_env(self, key: Any, params: Any) -> Any:
            x = jax.random.uniform(key, (1,), minval=-1)
            return observed(x, entries), State(time=0, x=x)

        def step_env(self, key: Any, state: Any, action: Any, params: Any) -> Any:
            x = state.x + FORCE * (action - 1)
            return observed(x, entries), State(time=state.time + 1, x=x), -abs(x[0]), False, {}

        def action_space(self, params: Any = None) -> Any:
            return spaces.Discrete(3)

    return Slide


if __name__ == "__main__":
    kind, seed, *entries = sys.argv[1:]
    task = {"gymnasium": in_gymnasium, "gymnax": in_gymnax}[kind](int(*entries))
    jaxrl.fit({"total_steps": 1024, "seed": int(seed)}, env=task)
