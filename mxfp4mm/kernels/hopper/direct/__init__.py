"""For little work with 4 bits, and for 16-bit weights: straight from memory to registers."""

from .config import HopperDirect

__all__ = ["HopperDirect"]
