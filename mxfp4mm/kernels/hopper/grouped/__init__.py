"""For experts with many choices: CTAs that stay, and take the next work from a counter."""

from .config import HopperGrouped
from .layout import BUDGETS, WARPGROUPS

__all__ = ["BUDGETS", "WARPGROUPS", "HopperGrouped"]
