"""Pictures of gymnax environments, drawn with Pillow and no display."""

from jaxrl.envs.drawing.catalog import Painter, frame_rate, painter_for
from jaxrl.envs.drawing.gif import write_gif

__all__ = ["Painter", "frame_rate", "painter_for", "write_gif"]
