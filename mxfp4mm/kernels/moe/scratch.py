"""The memory that one call works in."""

import math

import torch
from torch import Tensor

from ..common.rows import Form
from .problem import SPLIT_CHOICES, Mixture
from .sort import sort_words

_ALIGNMENT = 256
_MOST_BUFFERS = 16

Rows = tuple[Tensor, Tensor | None]  # and their scales


class Scratch:
    """Buffers come from torch's allocator, or one after another from a caller's `workspace`."""

    def __init__(self, device: torch.device, workspace: Tensor | None = None) -> None:
        self.device, self.used = device, 0
        self.workspace = None if workspace is None else workspace.view(-1).view(torch.uint8)

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        if self.workspace is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        first = self.used + -(self.workspace.data_ptr() + self.used) % _ALIGNMENT
        self.used = first + math.prod(shape) * dtype.itemsize
        if self.used > len(self.workspace):
            raise ValueError(f"the workspace has {len(self.workspace)} bytes, and needs at least {self.used}")
        return self.workspace[first : self.used].view(dtype).view(shape)

    def rows(self, count: int, form: Form, a_type: torch.dtype) -> Rows:
        kind, scale_kind = form.types(a_type)
        return self.new(kind, count, form.length), self.new(scale_kind, count, form.scales) if scale_kind else None


def workspace_bytes(mixture: Mixture) -> int:
    """Enough for any plan. It never falls as the tokens grow."""
    m, hidden, inner = mixture, mixture.up.k, mixture.down.k
    of_choice = inner + inner * (m.activation_bits != 16) + hidden * (not m.capacity)
    if m.is_adapted:
        of_choice = 2 * hidden + 4 * inner
    spare = 128  # for padding to whole chunks, and for scales
    rows = m.x_rows * (hidden + spare) + m.choices * (of_choice + spare)
    if not m.capacity:  # for the results of a second split, in this batch or a shorter one
        rows += hidden * max(min(m.choices, 2 * SPLIT_CHOICES - m.choices), 0)
    return 2 * rows + 4 * sum(sort_words(m, 1)) + _ALIGNMENT * _MOST_BUFFERS
