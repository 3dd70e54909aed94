"""For much work, with 16 bits: one launch whose blocks stay, and take tile after tile."""

from .config import HopperPersistent

__all__ = ["HopperPersistent"]
