"""Frames from a JAX environment's own `render`, and OpenGL for MuJoCo where there is no display."""

import contextlib
import ctypes.util
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from jaxrl.support.errors import InputError, describe_error

_INSTALL = (
    "On Debian or Ubuntu: apt install libegl1 libegl-mesa0 libgl1-mesa-dri. Or install libosmesa6, "
    "and set MUJOCO_GL=osmesa."
)
_STATES_AT_ONCE = 100


def as_frames(pictures: Iterator[Any]) -> Iterator[np.ndarray]:
    """Bytes of RGB, all of the first one's size."""
    from jaxrl.envs.drawing import as_frame

    yield (first := as_frame(next(pictures)))
    yield from (as_frame(each, first) for each in pictures)


def picture(render: Callable[..., Any], state: Any, params: Any) -> Any:
    """`render` takes the state, and perhaps the params. It gives an array or a figure."""
    takes_params = "params" in (names := list(inspect.signature(render).parameters))
    takes_params |= len(names) > 1 and "param" in names[1]
    drawn = render(state, params) if takes_params else render(state)
    figure = drawn[0] if isinstance(drawn, tuple) else drawn
    if not hasattr(figure, "savefig"):
        return drawn
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.array(canvas.buffer_rgba())


def trajectory(render: Callable[..., Any], states: Sequence[Any], model: Any) -> Iterator[Any]:
    """`render` takes a list of states, as in Brax and Playground. `model` is MuJoCo's, or None."""
    cameras = [model.camera(index).name for index in range(model.ncam)] if model else []
    # The default camera stays where it is, and a robot would walk out of the picture.
    camera = "track" if "track" in cameras else next(filter(None, cameras), None)
    options = {"camera": camera} if "camera" in inspect.signature(render).parameters else {}
    for start in range(0, len(states), _STATES_AT_ONCE):
        opengl = _opengl() if model else contextlib.nullcontext()
        with opengl, contextlib.redirect_stderr(io.StringIO()):  # Playground draws a progress bar.
            frames = render(list(states[start : start + _STATES_AT_ONCE]), **options)
        yield from frames


def check_opengl() -> None:
    import mujoco

    try:
        with _opengl():
            mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"MuJoCo cannot draw here: {describe_error(error)}. {_INSTALL}") from error


@contextlib.contextmanager
def _opengl() -> Iterator[None]:
    """MuJoCo chose its OpenGL when it was imported, and by default one that needs a display."""
    import mujoco

    chosen = any(os.environ.get(name) for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))
    if chosen or sys.platform != "linux":
        yield
        return
    module = sys.modules[mujoco.Renderer.__module__].gl_context
    before, module.GLContext = getattr(module, "GLContext", None), _headless_context()
    try:
        yield
    finally:
        module.GLContext = before


@cache
def _headless_context() -> Any:
    for library in ("EGL", "OSMesa"):
        if ctypes.util.find_library(library):
            return import_module(f"mujoco.{library.lower()}").GLContext
    raise InputError(f"MuJoCo needs EGL or OSMesa to draw with no display. {_INSTALL}")
