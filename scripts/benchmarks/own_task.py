"""python -m benchmarks.own_task KIND SEED: a user's script, with a brief `fit` of their task."""

import sys
from typing import Any

import jaxrl

FORCE, LIMIT = 0.1, 50


def in_gymnasium() -> Any:
    import gymnasium

    class Slide(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (1,))
        action_space = gymnasium.spaces.Discrete(3)

        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            super().reset(seed=seed)
            self.time, self.x = 0, self.np_random.uniform(-1, 1)
            return [self.x], {}

        def step(self, action: Any) -> Any:
            self.time, self.x = self.time + 1, self.x + FORCE * (action - 1)
            return [self.x], -abs(self.x), False, self.time == LIMIT, {}

    return Slide


def in_gymnax() -> Any:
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
            return x, State(time=0, x=x)

        def step_env(self, key: Any, state: Any, action: Any, params: Any) -> Any:
            x = state.x + FORCE * (action - 1)
            return x, State(time=state.time + 1, x=x), -abs(x[0]), False, {}

        def action_space(self, params: Any = None) -> Any:
            return spaces.Discrete(3)

    return Slide


if __name__ == "__main__":
    kind, seed = sys.argv[1:]
    task = {"gymnasium": in_gymnasium, "gymnax": in_gymnax}[kind]()
    jaxrl.fit({"total_steps": 1024, "seed": int(seed)}, env=task)
