"""For few rows of A, with 16-bit arithmetic: each warp copies, decodes and multiplies by itself."""

from .combine import HopperSkinnyCombine
from .config import HopperSkinny
from .experts import HopperSkinnyExperts

__all__ = ["HopperSkinny", "HopperSkinnyCombine", "HopperSkinnyExperts"]
