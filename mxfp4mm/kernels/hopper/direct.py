"""For little work: straight from memory to registers."""

import dataclasses
from typing import NamedTuple

import torch
import triton.language as tl

from ...submission import (
    Plan,
    axis_index,
    cdiv,
    code_offset,
    compile_launcher,
    gl,
    gluon_jit,
    is_power_of_two,
    require_config,
    scale_offset,
)
from .decoder import decode_words, in_decoder_order, weight_factor
from .launch import in_one_launch
from .ptx import SYNC_ANY, WARP_ANY, hopper, pair_larger_magnitude, ptx
from .rounding import round_to_mxfp4
from .store import store_parts

# Weights are read once, so they should be the first to leave L2.
_LOAD_ONCE = tl.constexpr("""{
    .reg .b64 policy;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    ld.relaxed.cta.global.L2::cache_hint.v2.b32 {$0, $1}, [$2], policy;
}""")
# 1.5 times a group's scale, twice over. $1 is the largest pair of this lane's half of the group.
_LEAST_BINADE = tl.constexpr("""{
    .reg .b32 top, other;
    shfl.sync.bfly.b32 other, $1, 1, 31, -1;
    max.xorsign.abs.bf16x2 top, $1, other;
    prmt.b32 other, top, 0, 0x1032;
    max.xorsign.abs.bf16x2 top, top, other;
    add.s32 top, top, 0x00200020;
    lop3.b32 top, top, 0x7F807F80, 0x00400040, 0xEA;
    mov.b32 other, 0x3E803E80;
    mul.rn.bf16x2 top, top, other;
    mov.b32 other, 0x00600060;
    max.bf16x2 $0, top, other;
}""")
# As _ROUND_PAIR, but without the detour through units of the scale: the magic number is 64 times
# 1.5 times the binade, which is at least $2. That overflows for values from 2^122.
_ROUND_SMALL_PAIR = tl.constexpr("""{
    .reg .b32 binade, times;
    lop3.b32 binade, $1, 0x7F807F80, 0x00400040, 0xEA;
    max.bf16x2 binade, binade, $2;
    mov.b32 times, 0x42804280;
    fma.rn.bf16x2 $0, binade, times, $1;
    mov.b32 times, 0xC280C280;
    fma.rn.bf16x2 $0, binade, times, $0;
}""")


class Operands(NamedTuple):
    """A thread's share of a step: the addresses of its pairs, words and scale bytes, or those themselves."""

    a: tl.tensor
    codes: tl.tensor
    scales: tl.tensor


@gluon_jit
def _own_indices(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Indices into what one thread holds: [1, ROWS, 1, 1, WIDTH] of [warp, row / 8, r, c, column]."""
    layout: tl.constexpr = gl.BlockedLayout(
        [1, ROWS, 1, 1, WIDTH], [1, 1, 8, 4, 1], [gl.num_warps(), 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    return axis_index(ROWS, 1, 5, layout), axis_index(WIDTH, 4, 5, layout)


@gluon_jit
def _of_all_threads(own: tl.tensor) -> tl.tensor:
    """What the threads hold, as one [warp, row, c, column] tensor. Nothing moves."""
    whole = own.broadcast_to(gl.num_warps(), own.shape[1], 8, 4, own.shape[4])
    return whole.reshape(gl.num_warps(), 8 * own.shape[1], 4, own.shape[4])


@gluon_jit
def _load_in_order(pointers: tl.tensor, text: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Run a load of WIDTH words. ptxas keeps relaxed loads in order; plain ones it may delay past a wait."""
    constraints: tl.constexpr = "=r," * WIDTH + "l," * (WIDTH - 1) + "l"
    return gl.inline_asm_elementwise(text, constraints, [pointers], gl.int32, False, WIDTH)


@gluon_jit
def _load_direct(source: Operands, step: tl.tensor, K: tl.constexpr) -> Operands:
    """This thread's share of a step of A, B and the scales."""
    a, codes, scales = source
    WARPS: tl.constexpr = gl.num_warps()
    pairs = _load_in_order(a + step * (32 * WARPS), "ld.relaxed.cta.global.v4.b32 {$0, $1, $2, $3}, [$4];", 4)
    words = _load_in_order(codes + step * (128 * WARPS), _LOAD_ONCE, 2)
    scales += scale_offset(0, step * (2 * WARPS), K)
    scale_bytes = _load_in_order(scales, "ld.relaxed.cta.global.u8 $0, [$1];", 1)
    return Operands(pairs, words, scale_bytes)


@gluon_jit
def _multiply_direct(loaded: Operands, total: tl.tensor, large: tl.tensor, SMALL: tl.constexpr) -> tl.tuple:
    """Add a step to `total`.

    SMALL assumes that B's scale bytes are below 128 and A is below 2^122. If not, `large` passes 127.
    """
    pairs, words, scale_bytes = loaded
    WARPS: tl.constexpr = gl.num_warps()
    if SMALL:
        largest = gl.expand_dims(gl.reduce(pairs, 4, pair_larger_magnitude), 4)
        least = gl.inline_asm_elementwise(_LEAST_BINADE, "=r,r", [largest], gl.int32, True, 1)
        pairs = gl.inline_asm_elementwise(_ROUND_SMALL_PAIR, "=r,r,r", [pairs, least], gl.int32, True, 1)
        values = in_decoder_order(_of_all_threads(pairs).reshape(WARPS, total.shape[2], 32))
        # The top byte of `least` is 123 or more for a group with a value from 2^122.
        large = gl.maximum(large, gl.maximum(gl.max(scale_bytes), (gl.max(least) >> 24) + 5))
    else:
        values = round_to_mxfp4(_of_all_threads(pairs).reshape(WARPS, total.shape[2], 32))
    halves = gl.split(values.permute(0, 3, 2, 1))
    words = _of_all_threads(words)
    factor = gl.convert_layout(_of_all_threads(weight_factor(scale_bytes, SMALL)), words.type.layout, True)
    mma: tl.constexpr = total.type.layout
    for u in gl.static_range(2):
        weights = decode_words(words, factor, u, SMALL).permute(0, 1, 3, 5, 2, 4)
        weights = weights.reshape(WARPS, total.shape[1], 32)
        total = hopper.mma_v2(
            gl.convert_layout(weights, gl.DotOperandLayout(0, mma, 2), assert_trivial=True),
            gl.convert_layout(halves[u], gl.DotOperandLayout(1, mma, 2), assert_trivial=True),
            total,
        )
    return total, large


@gluon_jit
def _sum_direct(source: Operands, steps: tl.tensor, K: tl.constexpr, SMALL: tl.constexpr) -> tl.tuple:
    """Every warp's sum over its `steps`, as [warp, BLOCK_M, BLOCK_N]. Loads run ahead of the arithmetic."""
    mma: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    total = gl.zeros([gl.num_warps(), 8 * source.codes.shape[1], 8 * source.a.shape[1]], gl.float32, mma)
    large = gl.to_tensor(0)
    SHARED_STEPS: tl.constexpr = K // (64 * gl.num_warps())  # Only some warps have a step after these.
    STEPS: tl.constexpr = (K + 64 * gl.num_warps() - 1) // (64 * gl.num_warps())
    AHEAD: tl.constexpr = 2
    HELD: tl.constexpr = source.a.numel + source.codes.numel + source.scales.numel  # registers for a step
    # Inside a loop ptxas waits for all loads at once. So a short K is unrolled, if the registers allow.
    if SMALL and STEPS > 1 and STEPS <= 8 and HELD * gl.num_warps() <= 448:
        queued = ()  # type: tuple
        for step in gl.static_range(STEPS + AHEAD):
            if step < STEPS:
                queued += (_load_direct(source, step if step < STEPS - 1 else steps - 1, K),)
            if step >= AHEAD and (step - AHEAD < SHARED_STEPS or steps == STEPS):
                total, large = _multiply_direct(queued[step - AHEAD], total, large, SMALL)
    elif steps > 0:
        loaded = _load_direct(source, 0, K)
        for step in range(1, steps):
            following = _load_direct(source, step, K)
            total, large = _multiply_direct(loaded, total, large, SMALL)
            loaded = following
        total, large = _multiply_direct(loaded, total, large, SMALL)
    return total.permute(0, 2, 1), large


@gluon_jit(do_not_specialize=["m"])
def _direct_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A block holds a tile of C; its warps take turns along K, two groups each.

    Lane 4 r + c holds quarter c of those 64 values, for rows r, r + 8, ... of both A and B.
    Only the final sum over the warps goes through shared memory.
    """
    WARPS: tl.constexpr = gl.num_warps()
    thread = ptx("mov.u32 $0, %tid.x;", ()).to(gl.uint32)  # This scalar differs between threads.
    r, quarter = thread >> 2 & 7, thread >> 5 << 2 | thread & 3
    first_column = gl.program_id(1).to(gl.uint32) * BLOCK_N

    row, word = _own_indices(BLOCK_N // 8, 2)
    codes += first_column.to(gl.int64) * (K // 8) + (quarter // 2 * 64 + r * 4 + quarter % 2 * 2)
    codes += code_offset(8 * row, 0, K) // 4 + word
    scales += scale_offset(first_column.to(gl.int64), 0, K) + scale_offset(r, quarter // 2, K)
    scales += scale_offset(8 * _own_indices(BLOCK_N // 8, 1)[0], 0, K)
    row, pair = _own_indices(BLOCK_M // 8, 8)
    row = gl.minimum(gl.program_id(0) * BLOCK_M + r.to(gl.int32) + 8 * row, m - 1)
    source = Operands(a + 8 * quarter + row.to(gl.int64) * (K // 2) + pair, codes, scales)

    steps = gl.to_tensor(K // (64 * WARPS))
    if K % (64 * WARPS) != 0:  # The vote shows ptxas that a warp's lanes agree.
        steps += ptx(WARP_ANY, ((thread < K // 2 % (32 * WARPS)).to(gl.int32),))
    # The cheaper arithmetic is tried first. A block that met a large value writes its tile again.
    parts, large = _sum_direct(source, steps, K, True)
    store_parts(out, parts, m, N)
    if ptx(SYNC_ANY, (large & 0x80,)) != 0:
        store_parts(out, _sum_direct(source, steps, K, False)[0], m, N)


@dataclasses.dataclass(frozen=True)
class HopperDirect:
    """One launch with the shortest start, for little work. Every block quantises its rows of A."""

    block_m: int  # 8, 16 or 32
    block_n: int  # 16, 32 or 64
    warps: int  # warps that share K

    def build(self, m: int, n: int, k: int) -> Plan:
        require_config(
            self,
            block_m=(is_power_of_two(self.block_m, 8), "a power of two from 8"),
            block_n=(
                is_power_of_two(self.block_n, 16) and n % self.block_n == 0,
                f"a power of two from 16 that divides N={n}",
            ),
            warps=(self.warps in (1, 2, 4, 8, 16, 32), "a power of two up to 32"),
        )
        constants = (n, k, self.block_m, self.block_n)
        start = compile_launcher(
            _direct_kernel,
            (cdiv(m, self.block_m), n // self.block_n, 1),
            (torch.int32, torch.int32, torch.uint8, torch.bfloat16, m),
            constants,
            num_warps=self.warps,
            # Told that registers are plentiful, ptxas issues the loads early.
            maxnreg=min(255, 2048 // self.warps),
        )
        return Plan(str(self), in_one_launch(start, m, n, m, *constants))
