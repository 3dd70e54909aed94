"""From dense modules to ours."""

from .replace import convert

__all__ = ["convert"]
