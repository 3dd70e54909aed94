"""The layers' work as `torch.library` operators."""

from .dense import is_plain_call, linear, matmul

__all__ = ["is_plain_call", "linear", "matmul"]
