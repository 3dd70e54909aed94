"""For middling work with 4 bits: one launch that rounds A and feeds warpgroup MMAs."""

from .config import HopperFused

__all__ = ["HopperFused"]
