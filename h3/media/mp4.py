"""The writer's former names, until their callers have moved."""

from .settings_tags import SETTINGS_KEY
from .writer import write_frames as write_mp4

__all__ = ["SETTINGS_KEY", "write_mp4"]
