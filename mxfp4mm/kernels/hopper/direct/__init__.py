"""For little work: straight from memory to registers."""

from .config import HopperDirect

__all__ = ["HopperDirect"]
