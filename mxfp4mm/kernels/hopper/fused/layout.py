"""The fused kernel's shared memory, and where a thread stands."""

import dataclasses
from typing import NamedTuple

import triton.language as tl

STRIP_BYTES = tl.constexpr(1024)  # a chunk of sixteen rows of B


@dataclasses.dataclass(frozen=True)
class Sizes:
    """All that is compiled into `fused_kernel`. A comes first in shared memory, as [chunk][half][row][128 bytes]."""

    k: int
    reads_fp16: bool
    is_even: bool  # C's width, so that a row's pairs are aligned
    pdl: bool
    block_m: int
    strips: int  # of B, and warps that multiply
    splits: int
    chunks: int  # in each split
    whole_chunks: int  # those that lie inside K in every split
    pieces: int  # of A, for each warp
    stages: int  # a warp's copies in flight: first of pieces, then of its strip's chunks
    codes_at: int  # [stage][strip]
    scales_at: int  # [pair of strips][block of two chunks]
    scales_pitch: int
    inbox_at: int  # for the other split's sums
    barriers_at: int  # one for each warp's inbox
    shared_bytes: int
    fp16: bool = False  # These three are for the decoder.
    format: str = "mxfp4"
    layout: str = "nibbles"


class Place(NamedTuple):
    first_chunk: tl.tensor  # of its CTA's split
    shared: tl.tensor  # the address of that CTA's memory
    warp: tl.tensor
    lane: tl.tensor
