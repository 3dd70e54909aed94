"""For experts with many choices: blocks that stay, and take the next work from a counter."""

from .config import HopperGrouped
from .layout import ROOMS

__all__ = ["ROOMS", "HopperGrouped"]
