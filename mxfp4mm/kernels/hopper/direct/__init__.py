"""For little work: straight from memory to registers."""

from .config import HopperDirect
from .experts import HopperDirectExperts

__all__ = ["HopperDirect", "HopperDirectExperts"]
