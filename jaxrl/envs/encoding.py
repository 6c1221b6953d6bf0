"""Choosing how images are scaled and convolved and where actions are centred, and saying so.

A run stores the choice in its config's `encoding` block, and keeps it whatever it is later
played on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.groups import ObservationGroups, entry_name, privileged_entries
from jaxrl.envs.protocol import Environment
from jaxrl.envs.spaces import Field, Spaces
from jaxrl.support.errors import InputError

_LOOSE = 8
"""A bound that is over this many times the largest value seen is not believed."""
_MOST_STORED = 2000
"""A config may hold only so many numbers. Beyond, centres and units follow the bounds."""
_MOST_DESCRIBED = 12


def choose_encoding(env: Environment, config: EnvConfig, stored: EncodingConfig) -> EncodingConfig:
    """Fill in what `stored` leaves open."""
    images, reals = _images(env.spaces).values(), env.spaces.actions.reals
    chosen: dict[str, Any] = {"carried": env.carried}
    if stored.privileged is None:
        chosen["privileged"] = privileged_entries(env.spaces)
    if reals:
        chosen["scaled_means"] = stored.scaled_means is not False
        chosen["action_centres"] = stored.action_centres or _brief(reals.centre)
        chosen["action_units"] = stored.action_units or _brief(reals.unit)
    if Convention.BYTE_IMAGES not in stored.conventions:
        chosen["scales"] = stored.scales or _scales(env, config.image_scale)
        chosen["image_axes"] = stored.image_axes or tuple(
            _height_axis(image.shape, config.image_layout or env.image_layout)[0]
            for image in images
        )
    return stored.model_copy(update=chosen)


def with_encoding(spaces: Spaces, encoding: EncodingConfig) -> Spaces:
    images, fields, reals = _images(spaces), spaces.fields, spaces.actions.reals
    scales, axes = encoding.scales or (1,) * len(fields), encoding.image_axes
    if has_byte_images := Convention.BYTE_IMAGES in encoding.conventions:
        scales = tuple(255 if x in images and fields[x].dtype == "u1" else 1 for x in fields)
        axes = (0,) * len(images)
    centres, units = encoding.action_centres, encoding.action_units
    if not (
        (len(fields), len(images)) == (len(scales), len(axes))
        and all(x + 2 <= len(f.shape) for x, f in zip(axes, images.values(), strict=True))
        and {len(centres), len(units)} <= ({0, 1, reals.size} if reals else {0})
    ):
        raise InputError("The run does not fit this environment's observations and actions.")
    for name, scale in zip(fields, scales, strict=True):
        fields[name] = replace(fields[name], scale=scale)
    for (name, image), axis in zip(images.items(), axes, strict=True):
        if not has_byte_images or len(image.shape) <= 3:
            fields[name] = replace(fields[name], height_axis=axis)
    if reals:
        reals.scaled_means = encoding.scaled_means is not False
    if reals and centres and units:
        reals.centre, reals.unit = (np.full(reals.size, x, np.float32) for x in (centres, units))
    observation = jax.tree.unflatten(jax.tree.structure(spaces.observation), fields.values())
    return replace(spaces, observation=observation)


def describe_encoding(spaces: Spaces, convolves: bool, normalizes: bool = False) -> str:
    """One line on how the network gets the observation."""

    def describe(name: str, field: Field) -> str:
        words = f"{name.partition('.')[2]} {field.dtype}{list(field.shape)}".lstrip()
        if field.categories:
            return f"{words}, one-hot from {field.categories[0]} to {field.categories[-1]}"
        words += f" divided by {field.scale:g}" if field.scale != 1 else ""
        if convolves and field.height_axis is not None:
            return f"{words}, convolved as {_as_image(field)}"
        return words + (" as it is" if field.scale == 1 else "")

    parts = [describe(*each) for each in spaces.fields.items()]
    if len(parts) > _MOST_DESCRIBED:
        parts[_MOST_DESCRIBED:] = [f"and {len(parts) - _MOST_DESCRIBED:,} more"]
    parts += [f"{key} left out" for key in spaces.left_out]
    masked = " Actions are masked." if spaces.mask is not None else ""
    normalized = " It is then normalised." if normalizes else ""
    return f"Observation: {'; '.join(parts)}.{normalized}{masked}"


def describe_inputs(inputs: ObservationGroups, has_critic: bool) -> str:
    """Who sees what, unless every network reads everything."""
    policy = listed(list(map(entry_name, inputs.policy)))
    if not has_critic or inputs.critic == inputs.policy:
        verb = "is" if len(inputs.policy) == 1 else "are"
        return f" Only {policy} {verb} read." if inputs.unread else ""
    # What the critic alone reads comes first, as a long list is cut short.
    critic = listed([entry_name(x) for x in sorted(inputs.critic, key=inputs.policy.__contains__)])
    return f" The policy reads {policy}, and the critic {critic}."


def describe_carried(env: Environment) -> str:
    return f" Each episode passes {listed(env.carried)} on to the next." if env.carried else ""


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_DESCRIBED
    return ", ".join(names[:_MOST_DESCRIBED]) + (f" and {more:,} more" if more > 0 else "")


def guesses(env: Environment, config: EnvConfig, convolves: bool) -> Iterator[str]:
    """A sentence for each choice that could well have been another."""
    layout = config.image_layout or env.image_layout
    for name, image in _images(env.spaces).items():
        if config.image_scale is None and image.scale * _LOOSE < (image.bound or 0):
            yield (
                f"The {name} may reach {image.bound:g}, but stayed within {image.scale:g} in "
                f"random play, so it is divided by {image.scale:g}. If it goes far higher, set "
                "env.image_scale."
            )
        elif config.image_scale is None and image.scale > _LOOSE * (image.bound or math.inf):
            yield (
                f"The {name} is declared to stay within {image.bound:g}, but went far beyond, so "
                f"it is divided by {image.scale:g}. To change that, set env.image_scale."
            )
        if convolves and not _height_axis(image.shape, layout)[1]:
            yield (
                f"The shape {list(image.shape)} of the {name} does not show where its channels "
                f"are. It is read as {_as_image(image)}. If that is wrong, set env.image_layout "
                "to channels_first or channels_last."
            )


def _images(spaces: Spaces) -> dict[str, Field]:
    return {name: field for name, field in spaces.fields.items() if len(field.shape) >= 2}


def _as_image(field: Field) -> str:
    height, width = field.shape[field.height_axis or 0 :][:2]
    channels = math.prod(field.shape) // (height * width)
    return f"{height}x{width} with {channels} channel{'s' * (channels != 1)}"


def _brief(numbers: np.ndarray) -> tuple[float, ...]:
    if (numbers == numbers[0]).all():
        return (float(numbers[0]),)
    return tuple(numbers.tolist()) if numbers.size <= _MOST_STORED else ()


def _scales(env: Environment, chosen: float | None) -> tuple[float, ...]:
    images = _images(env.spaces)
    if chosen is not None and not images:
        raise InputError("env.image_scale: the observation has no array of two or more axes.")
    bounded = {name: image for name, image in images.items() if image.bound}
    # Beside an image, a table of readings is left alone.
    found = dict.fromkeys(bounded or images, chosen) if chosen else _true_bounds(env, bounded)
    scales = tuple(found.get(name, field.scale) for name, field in env.spaces.fields.items())
    return scales if images or set(scales) != {1} else ()


def _true_bounds(env: Environment, images: dict[str, Field]) -> dict[str, float]:
    bounds = {name: max(image.bound or 1, 1) for name, image in images.items()}
    # MiniGrid declares up to 255 and uses up to 10. Others declare up to 1 and give pixels.
    doubted = (n for n, bound in bounds.items() if bound > 2 * _LOOSE or images[n].dtype == "u1")
    peaks = dict.fromkeys(doubted, 0.0)
    for observations in env.random_observations() if peaks else ():
        arrays = dict(zip(env.spaces.fields, jax.tree.leaves(observations), strict=True))
        for name, peak in list(peaks.items()):
            peaks[name] = max(peak, float(abs(arrays[name].astype("f4")).max(initial=0)))
            if images[name].dtype == "u1" and peaks[name] > _LOOSE * bounds[name]:
                bounds[name] = 255
            if bounds[name] > 2 * _LOOSE and peaks[name] * _LOOSE >= bounds[name]:
                del peaks[name]
        if not peaks:
            break
    bounds |= {name: max(x, 1) for name, x in peaks.items() if 0 < x * _LOOSE < bounds[name]}
    # Dividing by a power of two is exact, so floats that differ stay different.
    return {
        name: bound if images[name].dtype.kind in "biu" else 2.0 ** math.ceil(math.log2(bound))
        for name, bound in bounds.items()
    }


def _height_axis(shape: tuple[int, ...], layout: str | None) -> tuple[int, bool]:
    """The axis, and whether the shape leaves no doubt."""
    last = len(shape) - 2
    if layout is not None or not last:
        return last if layout == "channels_first" else max(last - 1, 0), True
    if len(shape) > 3:  # A stack of images, whose sides are the longest pair of neighbours.
        sides = [min(shape[axis : axis + 2]) for axis in range(last + 1)]
        return sides.index(max(sides)), sides.count(max(sides)) == 1

    def evidence(channels: int, middle: int, other: int) -> int:
        few = channels <= 4 < other or 2 * channels <= min(middle, other)
        return 2 * (middle == other != channels) + few

    for_first, for_last = evidence(*shape), evidence(*shape[::-1])
    return int(for_first > for_last), bool(for_first) != bool(for_last)
