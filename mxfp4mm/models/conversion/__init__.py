"""From dense modules to ours, and back."""

from .replace import convert
from .widen import widen

__all__ = ["convert", "widen"]
