"""For much work, with 16 bits: one launch whose CTAs stay, and take tile after tile."""

from .config import HopperPersistent
from .layout import TALLEST

__all__ = ["TALLEST", "HopperPersistent"]
