"""A Gymnasium environment whose parameters differ between episodes. Nothing here imports JAX.

It is made again for each new set of values. Setting an attribute would be quicker, but would miss
whatever the constructor derives from it.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from jaxrl.config.arguments import with_values
from jaxrl.envs.host.making import Maker, first_env, named_arguments
from jaxrl.envs.host.objects import layers, settings_of
from jaxrl.envs.variation import Stage, Variation, takes_real
from jaxrl.support.errors import InputError


def made_with(maker: Maker, values: Mapping[str, Any]) -> Maker:
    return replace(maker, params=with_values(maker.params, values))


def variation_of(maker: Maker, config: Any) -> Variation:
    """`config` is the `env` block."""

    def is_real(name: str) -> bool:
        source: Any = maker.source
        if isinstance(source, str) and (spec := gymnasium.registry.get(source)):
            source = spec.entry_point
            source = load_env_creator(source) if isinstance(source, str) else source
            if isinstance(spec.kwargs.get(name), float):
                return True
        return "." in name or takes_real(source, name)

    return Variation.of(config, is_real)


def check_can_vary(maker: Maker, variation: Variation, env_id: str, carries: Any) -> list[str]:
    """Gives a warning for each parameter that the constructor seems to ignore."""

    def compiled_in(maker: Maker) -> Any:
        with closing(first_env(maker, env_id)) as env:
            limits = [vars(layer).get("_max_episode_steps") for layer in layers(env)]
            return (env.action_space, _layout(env.observation_space), limits), settings_of(env)

    if carries:
        raise InputError(
            f"{variation[0].key}: the environment's episodes follow from one another, and making "
            "it again with other values would start them afresh."
        )
    source: Any = maker.source
    (nominal, settings), warnings = compiled_in(maker), []
    for part in variation:
        other, its_settings = compiled_in(made_with(maker, {part.name: part.opposite}))
        if other != nominal:
            raise InputError(
                f"{part.key} cannot change between episodes, as it sets the actions' space, the "
                "observations' shape or the time limit."
            )
        is_named = isinstance(source, str) or part.name in named_arguments(source)
        if not is_named and part.opposite != part.nominal and its_settings == settings:
            warnings.append(f"{part.key} seems to change nothing in the environment that is made.")
    return warnings


def _layout(space: Any) -> Any:
    """What the network depends on. The bounds of a Box may differ."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return list(map(_layout, space))
    return space if isinstance(space, gymnasium.spaces.Discrete) else space.shape


class Varying(gymnasium.Wrapper):
    """An episode follows from the seed and the count of resets, so a replay needs only those."""

    def __init__(self, maker: Maker, variation: Variation) -> None:
        super().__init__(maker())
        self._curriculum_stage: Stage = None
        self._maker, self._variation = maker, variation
        self._seed = self._resets = 0
        self._values: Mapping[str, Any] = MappingProxyType(variation.nominal)
        """Those of `self.env`. Not a dict, which a replay would restore without making it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._seed, self._resets = (self._seed, self._resets + 1) if seed is None else (seed, 0)
        episode = [self._seed, self._resets]
        drawn = self._variation.values(
            self._curriculum_stage, lambda name: np.random.default_rng([*episode, name]).random(())
        )
        seed = int(np.random.SeedSequence(episode).generate_state(1)[0] >> 1)
        values = {x.name: (int if x.is_whole else float)(drawn[x.name]) for x in self._variation}
        if values != self._values:
            self.env.close()  # First, as some simulators allow only one at a time.
            self.env, self._values = made_with(self._maker, values)(), MappingProxyType(values)
        return self.env.reset(seed=seed)
