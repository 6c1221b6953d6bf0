"""Spreading a function of one member over a study's members and over devices.

A single run is a study of one member. Every array that a program takes or returns has the
member axis first.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from jaxrl.core.state import State
from jaxrl.core.tuning import FEW_OBSERVERS, LIGHT, Tuning, tuning_for
from jaxrl.numerics import trees
from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.compiling import default_device
from jaxrl.support.errors import InputError
from jaxrl.support.resources import usable_cores

SHARED = -1
"""In a tree of observer axes: this part has none, and is the same on every device."""

_AXIS = "devices"


def choose_devices(wanted: int | str) -> list[Any]:
    first = default_device()
    available = jax.devices(first.platform)
    if jax.process_count() > 1:
        if wanted not in (1, "all", jax.device_count()):
            raise InputError("devices: several processes use all their devices; set it to all.")
        return available
    if wanted == 1:
        return [first]
    if isinstance(wanted, str):
        return available
    if wanted > len(available):
        raise InputError(f"devices: {wanted} were asked for, and JAX has {len(available)}.")
    return available[:wanted]


class Layout:
    def __init__(
        self, devices: Sequence[Any], members: int, observers: int, tuning: Tuning | None = None
    ) -> None:
        self.devices = list(devices)
        self.local_devices = [d for d in devices if d.process_index == jax.process_index()]
        self.members = members
        self.sharers = next((most for most in (1, 32) if members <= most), max(members, 256))
        """At least `members`. They share the memory that holds a chunk's results."""
        self.tuning = tuning or tuning_for(devices[0].platform)
        # Members are independent, so splitting them needs no communication.
        self._splits_members = members % len(devices) == 0
        if not self._splits_members and observers % len(devices):
            raise InputError(
                f"num_observers: {observers} cannot be shared equally by {len(devices)} devices."
            )
        self.device_axis = DeviceAxis() if self._splits_members else DeviceAxis(_AXIS, len(devices))
        self.observers_here = observers // self.device_axis.size
        self.members_here = members // len(devices) if self._splits_members else members
        self._mesh = Mesh(np.array(devices), (_AXIS,)) if len(devices) > 1 else None

    def for_one_call(self) -> "Layout":
        """Members that are not vectorised each get a call of their own.

        One program then serves any number of them, no buffer is copied, and each can have a core.
        """
        if self.tuning.vectorize_members:
            return self
        observers = self.observers_here * self.device_axis.size
        one = Layout(self.devices, self.members // self.members_here, observers, self.tuning)
        one.sharers = self.sharers
        return one

    @cached_property
    def calls_at_once(self) -> int:
        """Calls that span devices must reach them all in one order."""
        is_free = len(self.devices) == 1 and not self.tuning.vectorize_members
        return usable_cores() if is_free else 1

    def spread(self, function: Callable[..., Any], takes: Any, gives: Any) -> Callable[..., Any]:
        """`takes` and `gives` say where the observer axis is in the arguments and the result.

        `function` gets one member or several side by side, and before them `each`, which maps a
        function of one member over what it got.
        """
        alone = partial(function, lambda one: one)

        def over_members(*arguments: Any) -> Any:
            if self.members_here == 1:
                return trees.take(alone(*trees.take(arguments, 0)), None)
            return function(jax.vmap, *arguments)

        if self._mesh is None:
            return over_members
        # Unchecked, so that a gradient is each device's own until we add them up.
        return jax.shard_map(
            over_members,
            mesh=self._mesh,
            in_specs=jax.tree.map(self._spec, takes),
            out_specs=jax.tree.map(self._spec, gives),
            check_vma=False,
        )

    def compiler_options(
        self, deterministic: bool, parameters: int, has_physics: bool = False
    ) -> dict[str, Any]:
        """Options for our programs alone, where `XLA_FLAGS` does not set them."""
        platform = self.devices[0].platform
        if platform == "cpu":
            options: dict[str, Any] = {
                "xla_backend_optimization_level": 1,  # More compiles longer, and runs no faster.
                "xla_cpu_prefer_vector_width": 512,  # By default, half of an AVX-512 register.
            }
            if parameters <= LIGHT:
                # Reusing buffers keeps kernels in order on one thread, and these are too short
                # to be worth waking another.
                options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
                if self.observers_here <= FEW_OBSERVERS:  # Nor is any worth splitting in two.
                    options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
            if has_physics:  # YNNPACK is slower than plain loops at a simulator's many short sums.
                options["xla_cpu_experimental_ynn_fusion_type"] = (
                    "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
                )
            chosen = os.environ.get("XLA_FLAGS", "")
            return {name: value for name, value in options.items() if name not in chosen}
        if deterministic and platform == "gpu":
            return {"xla_gpu_deterministic_ops": True}
        return {}

    def shardings(self, axes: Any) -> Any:
        if (mesh := self._mesh) is None:
            return jax.tree.map(lambda _: self.everywhere, axes)
        return jax.tree.map(lambda axis: NamedSharding(mesh, self._spec(axis)), axes)

    @property
    def everywhere(self) -> Any:
        if self._mesh is None:
            return SingleDeviceSharding(self.devices[0])
        return NamedSharding(self._mesh, PartitionSpec())

    def place(self, tree: Any, axes: Any = SHARED) -> Any:
        """Copy host arrays, which every process must hold whole, to their devices."""

        def put(sharding: Any, part: Any) -> Any:
            if sharding.is_fully_addressable:
                # On a CPU the array would otherwise be shared, and then donated.
                return jax.device_put(part, sharding, may_alias=False)
            return jax.tree.map(
                lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
                part,
            )

        return jax.tree.map(put, self.shardings(axes), tree)

    def fetch(self, tree: Any, copy: bool = True) -> Any:
        """Bring arrays to the host. With several processes, all must call this together.

        Without `copy`, a CPU's arrays are shared, and must be let go before training goes on.
        """
        if not self.everywhere.is_fully_addressable:
            tree = jax.jit(_unchanged, out_shardings=self.everywhere)(tree)
        return jax.tree.map(np.array if copy else np.asarray, jax.device_get(tree))

    def fetch_state(self, state: State) -> State:
        """A copy, except for the replay buffer, which would double the memory."""
        rest = self.fetch(trees.without_keys(state.with_storage(None)))
        return rest.with_storage(self.fetch(state.storage, copy=False))

    def _spec(self, observer_axis: int) -> PartitionSpec:
        if self._splits_members:
            return PartitionSpec(_AXIS)
        if observer_axis == SHARED:
            return PartitionSpec()
        return PartitionSpec(*(None,) * (observer_axis + 1), _AXIS)


def study_layout(devices: Sequence[Any], members: int, observers: int) -> Layout:
    """A study's last or resumed batch may be of any size; rather than fail, leave devices idle."""
    count = len(devices)
    while members % count and observers % count and jax.process_count() == 1:
        count -= 1
    return Layout(devices[:count], members, observers)


def _unchanged(tree: Any) -> Any:
    return tree
