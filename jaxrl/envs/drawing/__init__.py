"""Pictures of gymnax environments, drawn with Pillow and no display."""

from jaxrl.envs.drawing.catalog import Painter, frame_rate, painter_for
from jaxrl.envs.drawing.gif import encode_gif

__all__ = ["Painter", "encode_gif", "frame_rate", "painter_for"]
