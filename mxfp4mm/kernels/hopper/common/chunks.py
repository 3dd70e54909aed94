"""How a warp decodes a chunk of sixteen rows of B that lies in shared memory, for 16-bit arithmetic.

Lane 4 r + c decodes word c of each group, for its *top* and its *low* row. It reads the scales of group c, or in NVFP4
those of half c / 2 of groups c % 2 and c % 2 + 2, and gets the others from its neighbours.
"""

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit
from .decoder import (
    LARGEST_PLAIN_SCALE,
    SPREAD_GAIN,
    nvfp4_factors,
    plain_factor,
    plain_factors,
    scaled_pairs,
    times_any_scale,
    wide_type,
)
from .ptx import in_any_lane, pair_mul, ptx, scale_pair, thread_number, twice
from .wgmma import update


@gluon_jit
def own_scale(P: tl.constexpr) -> tl.tensor:
    """Where this lane's first scale of a block's first row lies. In MXFP4, that of an odd chunk is two bytes on."""
    lane = thread_number()
    return (lane & 3) * 64 if P.format == "mxfp4" else (lane & 1) * 64 + (lane & 2)


@gluon_jit
def row_place(row: tl.tensor) -> tl.tensor:
    """How much further that of a `row` lies, among blocks that follow each other."""
    return (row >> 5) * 256 + (row & 15) * 4 + (row >> 4 & 1)


@gluon_jit
def read_scales(at: tl.tensor, chunk: tl.tensor, places: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """The bytes of the top and the low row, for each group that this lane reads. They lie at `places` from `at`."""
    scales = ()  # type: tuple
    for i in gl.static_range(2 if P.format == "mxfp4" else 4):
        further = 2 * (chunk & 1) if P.format == "mxfp4" else i // 2 * 128
        scales += (ptx("ld.shared.u8 $0, [$1];", (at + further + places[i % 2],)),)
    return scales


@compile_time
def _gain(layout: str) -> int:
    return SPREAD_GAIN.value if layout == "spread" else 0


@gluon_jit
def has_large(scales: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """Whether any lane has a scale that is beyond a plain factor."""
    largest = scales[0]
    for i in gl.static_range(1, len(scales)):
        largest = gl.maximum(largest, scales[i])
    return P.format == "mxfp4" and in_any_lane(largest > LARGEST_PLAIN_SCALE - _gain(P.layout))


@gluon_jit
def _from_group(value: tl.tensor, group: tl.tensor) -> tl.tensor:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;", (value, gl.to_tensor(group)))


@gluon_jit
def _from_neighbour(value: tl.tensor, which: tl.tensor) -> tl.tensor:
    """From the first or the second of this lane's two."""
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 0x1E1F, -1;", (value, gl.to_tensor(which)))


@gluon_jit
def decode_half(
    words: tl.tuple, scales: tl.tuple, is_large: tl.tensor, FIRST: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """The weights of four MMAs: two groups, from the FIRST. The `words` are those of the top and low row of each."""
    dtype: tl.constexpr = wide_type(16, P.fp16)
    if P.format == "nvfp4":
        factors = nvfp4_factors(scales[FIRST] + (scales[FIRST + 1] << 16), dtype)
    else:  # Large scales are left out, and follow.
        factors = plain_factors(scales[0], scales[1], dtype) + _gain(P.layout) * 0x00800080
        factors = gl.where(is_large, plain_factor(127, dtype), factors)
    weights = ()  # type: tuple
    for group in gl.static_range(2):
        for u in gl.static_range(2):
            if P.format == "nvfp4" and P.layout == "repacked":  # Each MMA then has a half of its own.
                both = _from_group(factors, 2 * u + group)
            elif u == 0:
                both = _from_group(factors, FIRST + group) if P.format == "mxfp4" else _from_neighbour(factors, group)
            top = scaled_pairs(words[2 * group], twice(both, False), u, P)
            low = scaled_pairs(words[2 * group + 1], twice(both, True), u, P)
            weights += (top[0], low[0], top[1], low[1])
    if P.format == "mxfp4" and is_large:
        scaled = ()  # type: tuple
        for group in gl.static_range(2):
            own = _from_group(scales[0], FIRST + group), _from_group(scales[1], FIRST + group)
            for i in gl.static_range(8):
                pair = weights[8 * group + i]
                if P.layout == "spread":
                    pair = pair_mul(pair, scale_pair(127 + SPREAD_GAIN), dtype)
                scaled += (times_any_scale(pair, own[i % 2], dtype),)
        weights = scaled
    return weights


@compile_time
def _mma_text(fp16: bool) -> str:
    """After the accumulators come four words of weights, and two of A."""
    kind, operands = "f16" if fp16 else "bf16", "{$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@gluon_jit
def add_group(acc: tl.tuple, weights: tl.tuple, pairs: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """The warp by itself adds a group's `weights` times eight rows of A, whose `pairs` are in the decoder's order."""
    for u in gl.static_range(2):
        acc = update(_mma_text(P.fp16), acc, weights[4 * u : 4 * u + 4] + pairs[2 * u : 2 * u + 2])
    return acc
