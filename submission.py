#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = dequant(quant(A)) @ dequant(B).T for bf16 A and preshuffled MXFP4 B, summed in fp32.

Sections, in order: formats; the portable kernel; the route through aiter; helpers for Gluon;
the gfx950 kernel; the Hopper kernels; the choice of tiles; dispatch.

Terms: a *group* is 32 values along K that share a scale, a *chunk* is four groups, and a
*strip* is 16 rows of B. A *word* holds eight 4-bit codes and a *pair* two bf16 values, both in
32 bits. A *config* is a kernel with its tile sizes, and a *plan* is a config built for a shape.
"""

import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A vendor's build of Triton may lack another vendor's part of Gluon, or all of it.
try:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
except ImportError:
    gluon = gl = None
try:
    from triton.experimental.gluon.language.amd import cdna4
except ImportError:
    cdna4 = None
try:
    from triton.experimental.gluon.language.nvidia import hopper
except ImportError:
    hopper = None
# The allocator that torch.compile's own code calls. It skips the dispatcher, but is not public.
try:
    from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
except ImportError:
    _empty_strided_cuda = None

_gluon_jit = gluon.jit if gl else triton.jit
_compile_time = gluon.constexpr_function if gl else triton.constexpr_function

_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

Shape = tuple[int, int, int]
Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]
Gemm = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # writes its last argument


class Plan(NamedTuple):
    """`run(A, B_shuffle, B_scale_sh)` for one shape. `fallback` says why a faster path is off."""

    path: str
    run: Multiply
    fallback: str = ""


def _cdiv(x: int, y: int) -> int:
    return -(-x // y)


def _power_of_two(x: int, lowest: int, highest: int) -> int:
    """The least power of two that covers `x`, kept within the bounds."""
    return min(max(1 << (x - 1).bit_length(), lowest), highest)


def _prepare(
    kernel: Any,
    grid: tuple[int, int, int],
    example: tuple,
    constants: tuple,
    shared_bytes: int | None = None,
    **options: Any,
) -> Callable[..., None]:
    """Compile `kernel`, and return a way to start it that skips the JIT's dispatch.

    `example` has a dtype for each pointer. Those are later given as 16-byte aligned addresses,
    and the `constants` follow the other arguments again.
    A kernel that addresses shared memory itself states in `shared_bytes` how much it allocates.
    """
    compiled = kernel.warmup(*example, *constants, grid=grid, **options)
    if shared_bytes not in (None, compiled.metadata.shared):
        raise RuntimeError(f"Triton {triton.__version__} lays out the shared memory of {compiled.name} in a new way")
    return compiled[grid]


# ------------------------------------------------------------------------------------------------
# Formats, on the host. Codes and scales are uint8 here.
# ------------------------------------------------------------------------------------------------


def _scale_values(scales: Tensor) -> Tensor:
    values = (scales.int() << 23).clamp_(min=0x00400000).view(torch.float32)
    return torch.where(scales == 255, torch.nan, values)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major codes [R, K/2] and scales [R, K/32] of `x` [R, K], by the steps of `_encode`."""
    bits = x.float().unflatten(1, (x.shape[1] // 32, 32)).view(torch.int32)
    magnitudes = bits & 0x7FFFFFFF
    largest = magnitudes.amax(2, keepdim=True)
    scales = (((largest + 0x200000) >> 23) - 2).clamp_(min=0)
    scaled = magnitudes.view(torch.float32) * _scale_values(254 - scales)
    binade = ((scaled.view(torch.int32) >> 23) - 127).clamp_(min=0)
    magic = (binade + 149) << 23
    steps = (scaled + magic.view(torch.float32)).view(torch.int32) - magic
    codes = (((steps + 2 * binade) & 7) | ((bits >> 28) & 8)).flatten(1)
    scales = torch.where(largest >= 0x7F800000, 255, scales)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).byte(), scales.squeeze(2).byte()


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values [R, K] of row-major codes and scales."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=2).int()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])[nibbles].reshape(*scales.shape, 32)
    return (values * _scale_values(scales)[:, :, None]).flatten(1)


def shuffle_codes(codes: Tensor) -> Tensor:
    """[strip][row][group][16 bytes] to [strip][group][row][16 bytes]."""
    n, width = codes.shape
    return codes.reshape(n // 16, 16, width // 16, 16).transpose(1, 2).reshape(n, width)


def unshuffle_codes(shuffled: Tensor) -> Tensor:
    """The inverse of `shuffle_codes`."""
    n, width = shuffled.shape
    return shuffled.reshape(n // 16, width // 16, 16, 16).transpose(1, 2).reshape(n, width)


def padded_scale_shape(rows: int, k: int) -> tuple[int, int]:
    """The shape of the shuffled scales of a [rows, k] matrix."""
    return _cdiv(rows, 256) * 256, _cdiv(k, 256) * 8


def shuffle_scales(scales: Tensor) -> Tensor:
    """Pad with zeros, and reorder to [n/32][g/8][g%4][n%16][g/4%2][n/16%2] for row n, group g."""
    n, groups = padded_scale_shape(scales.shape[0], 32 * scales.shape[1])
    padded = torch.nn.functional.pad(scales, (0, groups - scales.shape[1], 0, n - scales.shape[0]))
    return padded.reshape(n // 32, 2, 16, groups // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).reshape(n, groups)


def unshuffle_scales(shuffled: Tensor, rows: int, k: int) -> Tensor:
    """The inverse of `shuffle_scales`, for a [rows, k] matrix."""
    n, groups = shuffled.shape
    padded = shuffled.reshape(n // 32, groups // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return padded.reshape(n, groups)[:rows, : k // 32]


def _multiply_in_torch(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The CPU path. It decodes a few rows of B at a time, to hold no full copy."""
    n, k, rows = codes.shape[0], a.shape[1], 256
    activations = dequantize(*quantize(a.detach())).double()
    codes, scales = codes.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
    out = a.new_empty((a.shape[0], n))
    for first in range(0, n, rows):
        block = slice(first, first + rows)
        # float64 keeps autocast and reduced-precision matmul settings away from the sum.
        weights = dequantize(unshuffle_codes(codes[block]), scales[block]).double()
        out[:, block] = activations @ weights.T
    return out


# ------------------------------------------------------------------------------------------------
# Formats, in kernels. These are plain arithmetic, so Triton and Gluon kernels share them.
# ------------------------------------------------------------------------------------------------


@triton.jit
def _code_offset(row: tl.tensor, group: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The byte of B_shuffle at which a row's group starts."""
    return row // 16 * (8 * K) + row % 16 * 16 + group * 256


@triton.jit
def _scale_offset(row: tl.tensor, group: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The byte of the shuffled scales that belongs to a row's group."""
    row_part = row // 32 * ((K + 255) // 256 * 256) + row % 16 * 4 + row // 16 % 2
    return row_part + (group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2)


@triton.jit
def _scale_byte(largest: tl.tensor) -> tl.tensor:
    """The scale of a group, from the bf16 bits of its largest magnitude."""
    return tl.maximum(((largest + 0x20) >> 7) - 2, 0)


# ------------------------------------------------------------------------------------------------
# The portable kernel
# ------------------------------------------------------------------------------------------------


@triton.jit
def _encode(bits: tl.tensor) -> tl.tuple:
    """Codes [R, K/2] and scales [R, K/32] of the bf16 bit patterns `bits` [R, K]."""
    R: tl.constexpr = bits.shape[0]
    K: tl.constexpr = bits.shape[1]
    bits = tl.reshape(bits.to(tl.int32), (R, K // 32, 32))
    magnitudes = bits & 0x7FFF
    largest = tl.max(magnitudes, 2)
    scales = _scale_byte(largest)
    inverse = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    scaled = (magnitudes << 16).to(tl.float32, bitcast=True) * inverse[:, :, None]
    # Adding a number whose last bit is worth one FP4 step rounds to even, and counts the steps.
    # The scale's rule keeps `scaled` below 7, so nothing rounds past 6.
    binade = tl.maximum((scaled.to(tl.int32, bitcast=True) >> 23) - 127, 0)
    magic = (binade + 149) << 23
    steps = (scaled + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    codes = ((steps + 2 * binade) & 7) | ((bits >> 12) & 8)
    even, odd = tl.split(tl.reshape(codes, (R, K // 2, 2)))
    return (even | odd << 4).to(tl.uint8), tl.where(largest >= 0x7F80, 255, scales).to(tl.uint8)


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values [R, K] of codes [R, K/2] and scales [R, K/32], ready for `tl.dot`."""
    R: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    codes = codes.to(tl.int32)
    nibbles = tl.reshape(tl.join(codes & 15, codes >> 4), (R, GROUPS, 32))
    # At the foot of the exponent field, a code reads as its value times 2^-126.
    tiny = ((nibbles & 7) << 22 | (nibbles & 8) << 28).to(tl.float32, bitcast=True)
    scales = scales.to(tl.int32)
    factors = tl.where(scales == 255, 0x7FC00000, tl.maximum(scales << 23, 0x00400000))
    values = tiny * 2.0**126 * factors.to(tl.float32, bitcast=True)[:, :, None]
    if not _INTERPRETED:  # Triton 3.6 interprets a bf16 dot wrongly.
        values = values.to(tl.bfloat16)
    return tl.reshape(values, (R, GROUPS * 32))


@triton.jit
def _narrow(total: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`total` in the output's type."""
    if _INTERPRETED and dtype == tl.bfloat16:  # Triton 3.6 interprets this cast as truncation.
        bits = total.to(tl.uint32, bitcast=True)
        bits = tl.where(total == total, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        narrowed = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = total.to(dtype)
    return narrowed


@triton.jit(do_not_specialize=["m"])
def _portable_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SCALED_DOT: tl.constexpr,
) -> None:
    """A program holds one tile of C over one share of K, and writes it to out[split]."""
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    WHOLE: tl.constexpr = K % (BLOCK_K * SPLITS) == 0
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    first_column = tl.program_id(1).to(tl.int64) * BLOCK_N
    a += first_row * K
    codes += _code_offset(first_column, 0, K)
    scales += _scale_offset(first_column, 0, K)
    row = tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)
    in_m = row < m - tl.program_id(0) * BLOCK_M
    in_n = (column < N - tl.program_id(1) * BLOCK_N) | (N % BLOCK_N == 0)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        first_group = (tl.program_id(2) * STEPS + step) * (BLOCK_K // 32)
        k = first_group * 32 + tl.arange(0, BLOCK_K)[None, :]
        a_codes, a_scales = _encode(tl.load(a + (row * K + k), in_m & ((k < K) | WHOLE), 0))
        group = first_group + tl.arange(0, BLOCK_K // 32)[None, :]
        present = in_n[:, None] & ((group < K // 32) | WHOLE)
        b_scales = tl.load(scales + _scale_offset(column[:, None], group, K), present, 0)
        offsets = _code_offset(column[:, None], group, K)[:, :, None] + tl.arange(0, 16)
        b_codes = tl.reshape(tl.load(codes + offsets, present[:, :, None], 0), (BLOCK_N, BLOCK_K // 2))
        if SCALED_DOT:
            total = tl.dot_scaled(a_codes, a_scales, "e2m1", b_codes.T, b_scales, "e2m1", total)
        else:
            total = tl.dot(_decode(a_codes, a_scales), _decode(b_codes, b_scales).T, total)

    out += (tl.program_id(2).to(tl.int64) * m + first_row) * N + first_column
    tl.store(out + (row * N + column), _narrow(total, out.dtype.element_ty), in_m & in_n[None, :])


@triton.jit
def _reduce_kernel(
    partials: tl.tensor, out: tl.tensor, size: tl.int64, SPLITS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """A program adds BLOCK elements of the fp32 `partials` [SPLITS, size], always in one order.

    With EARLY it was launched before its producer ended, and waits for it.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    total = tl.load(partials + index, index < size)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * size + index, index < size)
    tl.store(out + index, _narrow(total, tl.bfloat16), index < size)


_REDUCE_BLOCK = 512


def _with_reduce(gemm: Gemm, m: int, n: int, splits: int) -> Multiply:
    """`gemm` writes C, or fp32 partials [splits, M, N], which are then added."""
    block = 16384 if _INTERPRETED else _REDUCE_BLOCK

    def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        out = a.new_empty(m, n)
        partials = a.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else out
        gemm(a, codes, scales, partials)
        if splits > 1:
            _reduce_kernel[(_cdiv(m * n, block),)](partials, out, m * n, splits, block, False)
        return out

    return run


@dataclasses.dataclass(frozen=True)
class Portable:
    """Plain Triton, for any GPU and for the interpreter."""

    block_m: int
    block_n: int  # a multiple of 32, the rows that share a run of scales
    block_k: int
    warps: int
    splits: int  # programs that share K; more than one needs the reduce kernel
    scaled_dot: bool = False  # multiply the codes with `tl.dot_scaled`, on gfx950

    def build(self, m: int, n: int, k: int) -> Plan:
        grid = (_cdiv(m, self.block_m), _cdiv(n, self.block_n), self.splits)
        constants = (n, k, self.block_m, self.block_n, self.block_k, self.splits, self.scaled_dot)
        options = {"num_warps": self.warps, "num_stages": 2}
        if self.scaled_dot:
            options["matrix_instr_nonkdim"] = 16

        # This goes through the JIT each time: on AMD it picks other code for tensors over 2 GiB.
        def gemm(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
            inputs = (a.view(torch.int16), codes.view(torch.uint8), scales.view(torch.uint8))
            _portable_kernel[grid](*inputs, out, m, *constants, **options)

        return Plan(f"{self}{' in the interpreter' if _INTERPRETED else ''}", _with_reduce(gemm, m, n, self.splits))


# ------------------------------------------------------------------------------------------------
# The route through aiter
# ------------------------------------------------------------------------------------------------


@triton.jit(do_not_specialize=["m"])
def _quantize_kernel(a: tl.tensor, codes: tl.tensor, scales: tl.tensor, m: tl.tensor, K: tl.constexpr) -> None:
    """A program holds 32 rows by 256 values of A: one run of shuffled scales, padding included."""
    first_row = tl.program_id(0) * 32
    row = first_row + tl.arange(0, 32)[:, None]
    k = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    a_codes, a_scales = _encode(tl.load(a + (row * K + k), row < m, 0))
    byte = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    tl.store(codes + (row * (K // 2) + byte), a_codes, row < m)
    group = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]
    tl.store(scales + _scale_offset(row, group, K), a_scales)


@functools.cache
def load_aiter() -> Any:
    """AMD's aiter, or None. PyPI has an unrelated package of that name."""
    try:
        import aiter
    except Exception as error:  # Its import builds and loads native code, and can fail in any way.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "aiter"):
            warnings.warn(f"mxfp4mm: aiter is installed but fails to import: {error!r}", stacklevel=2)
        return None
    return aiter if hasattr(aiter, "gemm_a4w4") and hasattr(aiter, "dtypes") else None


@dataclasses.dataclass(frozen=True)
class Aiter:
    """Our quantise kernel, then `aiter.gemm_a4w4`."""

    @staticmethod
    def serves(m: int, n: int, k: int) -> bool:
        """aiter is reported to mishandle an empty A, padded scale rows and offsets past 2^31."""
        rows = _cdiv(m, 256) * 256
        fits = max(2 * rows * n, 2 * rows * k, n * k) < 2**31
        return m > 0 and k % 256 == 0 and fits and load_aiter() is not None

    def build(self, m: int, n: int, k: int) -> Plan:
        aiter = load_aiter()
        code_type, scale_type = aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0
        scale_shape = padded_scale_shape(m, k)

        def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            a_codes = a.new_empty((m, k // 2), dtype=torch.uint8)
            a_scales = a.new_empty(scale_shape, dtype=torch.uint8)
            _quantize_kernel[(scale_shape[0] // 32, k // 256)](a.view(torch.int16), a_codes, a_scales, m, k)
            return aiter.gemm_a4w4(
                a_codes.view(code_type),
                codes.view(code_type),
                a_scales.view(scale_type),
                scales.view(scale_type),
                dtype=aiter.dtypes.bf16,
                bpreshuffle=True,
            )

        return Plan(str(self), run)


# ------------------------------------------------------------------------------------------------
# Helpers for Gluon
# ------------------------------------------------------------------------------------------------


@_compile_time
def _axis_layout(layout: object, rank: int, axis: int) -> object:
    for other in reversed(range(rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@_gluon_jit
def _index(size: tl.constexpr, axis: tl.constexpr, rank: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """0 .. size - 1 along `axis`, ready to broadcast over the other axes of `layout`."""
    index = gl.arange(0, size, _axis_layout(layout, rank, axis))
    for other in gl.static_range(rank):
        if other != axis:
            index = gl.expand_dims(index, other)
    return index


@_compile_time
def _row_major_layout(shape: list[int], width: int, warps: int, lanes: int = 32, first_axis: int = 0) -> object:
    """Threads in address order, `width` elements each. Axes before `first_axis` stay in a thread."""
    rank = len(shape)
    per_thread, per_warp, per_block = [1] * (rank - 1) + [width], [1] * rank, [1] * rank
    for axis in reversed(range(first_axis, rank)):
        last = axis == first_axis
        left = max(shape[axis] // per_thread[axis], 1)
        per_warp[axis] = lanes if last else min(left, lanes)
        per_block[axis] = warps if last else min(max(left // per_warp[axis], 1), warps)
        lanes, warps = lanes // per_warp[axis], warps // per_block[axis]
    return gl.BlockedLayout(per_thread, per_warp, per_block, list(reversed(range(rank))))


@_gluon_jit
def _sum_parts(parts: tl.tensor, dtype: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Add the warps' `parts` [P, rows, columns] in a fixed order, through shared memory.

    Returns the [1, rows, columns] sum in address order, and its row and column indices.
    """
    ROWS: tl.constexpr = parts.shape[1]
    COLUMNS: tl.constexpr = parts.shape[2]
    if parts.shape[0] == 1:
        parts = parts.to(dtype)
    WIDE: tl.constexpr = parts.dtype == gl.float32
    WIDTH: tl.constexpr = min(max(ROWS * COLUMNS // (LANES * gl.num_warps()), 1), 4 if WIDE else 8)
    layout: tl.constexpr = _row_major_layout(parts.shape, WIDTH, gl.num_warps(), LANES, 1)
    PHASES: tl.constexpr = min(4 if WIDE else 8, COLUMNS // 8)
    swizzle: tl.constexpr = gl.SwizzledSharedLayout(8, 2 if WIDE else 1, PHASES, [2, 1, 0])
    total = gl.allocate_shared_memory(parts.dtype, parts.shape, swizzle, parts).load(layout)
    if parts.shape[0] > 1:
        total = gl.expand_dims(gl.sum(total, 0), 0).to(dtype)
    return total, _index(ROWS, 1, 3, layout), _index(COLUMNS, 2, 3, layout)


# ------------------------------------------------------------------------------------------------
# gfx950: FP4 on the scaled MFMA
# ------------------------------------------------------------------------------------------------


@tl.core.extern
def _thread_in_workgroup(_semantic: object = None) -> tl.tensor:
    intrinsic = {(): ("llvm.amdgcn.workitem.id.x", tl.int32)}
    return tl.core.extern_elementwise("", "", [], intrinsic, is_pure=True, _semantic=_semantic)


# $0..$3 take the codes, $4..$19 hold a group's pairs and $20 its scale. A conversion fills one
# byte of a word, which must not be touched by the next instruction, so the four words take
# turns. An MFMA may follow, and needs two wait states; LLVM sees no hazards in here.
_CONVERT_GROUP = tl.constexpr(
    "\n".join(
        f"v_cvt_scalef32_pk_fp4_bf16 ${word}, ${4 + 4 * word + byte}, $20 op_sel:[0,0,{byte % 2},{byte // 2}]"
        for byte in range(4)
        for word in range(4)
    )
    + "\ns_nop 1"
)
# The words start as zeros that LLVM writes, so it keeps them clear of MFMAs still in flight.
_CONVERT_OPERANDS = tl.constexpr("=&v," * 4 + "v," * 17 + "0,1,2,3")


@_gluon_jit
def _unstack(x: tl.tensor) -> tl.tuple:
    """The slices of [R, G, 2^i] along the last axis, which lies in one lane."""
    if x.shape[2] == 2:
        slices = gl.split(x)
    else:
        low, high = gl.split(x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2))
        slices = _unstack(low) + _unstack(high)
    return slices


@_gluon_jit
def _larger_halves(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("v_pk_max_u16 $0, $1, $2", "=v,0,v", [x, y], gl.int32, True, 1)


@_gluon_jit
def _convert_groups(pairs: tl.tensor) -> tl.tuple:
    """Codes [R, 64] and scales [R, 4] of a chunk's `pairs` [R, 4, 16]; a lane holds a group."""
    # All that follows depends on this mask, so the clobber keeps it behind every earlier load.
    mask = gl.inline_asm_elementwise("s_mov_b32 $0, 0x7fff7fff", "=s,~{memory}", [], gl.int32, False, 1)
    columns = _unstack(pairs)
    largest = gl.reduce(pairs & mask, 2, _larger_halves)
    largest = gl.maximum(largest >> 16, largest & 0xFFFF)
    largest = gl.convert_layout(largest, columns[0].type.layout, assert_trivial=True)
    scales = _scale_byte(largest)
    operands = columns + (scales << 23,) + (gl.zeros_like(scales),) * 4
    w = gl.inline_asm_elementwise(_CONVERT_GROUP, _CONVERT_OPERANDS, operands, (gl.int32,) * 4, True, 1)
    words = gl.join(gl.join(w[0], w[2]), gl.join(w[1], w[3]))
    codes = gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)).to(gl.uint8)
    return codes.reshape(pairs.shape[0], 64), gl.where(largest >= 0x7F80, 255, scales).to(gl.uint8)


@_gluon_jit
def _load_chunk(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    chunk: tl.tensor,
    rows_left: tl.tensor,
    first_column: tl.tensor,
    mfma: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STRIPS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    """One wave's chunk of A, B and the scales, each where the MFMA wants it."""
    WAVES: tl.constexpr = gl.num_warps()
    ROWS: tl.constexpr = triton.next_power_of_2(STRIPS) * WAVES * 16
    groups_left = 4 if WHOLE else K // 32 - 4 * chunk

    a_layout: tl.constexpr = gl.BlockedLayout([1, 1, 16], [16, 4, 1], [1, WAVES, 1], [2, 0, 1])
    row = gl.minimum(_index(BLOCK_M, 0, 3, a_layout), rows_left - 1)
    group = _index(4, 1, 3, a_layout)
    offsets = row * (K // 2) + group * 16 + _index(16, 2, 3, a_layout) + chunk * 64
    pairs = cdna4.buffer_load(a, offsets, None if WHOLE else group < groups_left)

    b_layout: tl.constexpr = gl.DotOperandLayout(0, mfma, 16)
    row = _index(ROWS, 0, 2, b_layout)
    column = row // (16 * WAVES) * 16 + row % 16
    byte = _index(64, 1, 2, b_layout)
    offsets = _code_offset(column, byte // 16, K) + byte % 16 + chunk * 1024
    b_codes = cdna4.buffer_load(codes, offsets, (column < 16 * STRIPS) & (byte // 16 < groups_left))

    scale_layout: tl.constexpr = cdna4.get_mfma_scale_layout(b_layout, [ROWS, 4])
    row = _index(ROWS, 0, 2, scale_layout)
    strip = row // (16 * WAVES)
    group = _index(4, 1, 2, scale_layout)
    offsets = _scale_offset(row % 16, group, K) + _scale_offset(first_column + 16 * strip, 4 * chunk, K)
    b_scales = cdna4.buffer_load(scales, offsets, (strip < STRIPS) & (group < groups_left))
    return pairs, b_codes, b_scales


@_gluon_jit
def _multiply_chunk(pairs: tl.tensor, b_codes: tl.tensor, b_scales: tl.tensor, total: tl.tensor) -> tl.tensor:
    layout: tl.constexpr = gl.DotOperandLayout(1, total.type.layout, 16)
    a_codes, a_scales = _convert_groups(pairs)
    a_codes = gl.convert_layout(a_codes.permute(1, 0), layout, assert_trivial=True)
    scale_layout: tl.constexpr = cdna4.get_mfma_scale_layout(layout, a_scales.shape)
    a_scales = gl.convert_layout(a_scales, scale_layout, assert_trivial=True)
    return cdna4.mfma_scaled(b_codes, b_scales, "e2m1", a_codes, a_scales, "e2m1", total)


@_gluon_jit(do_not_specialize=["m"])
def _gfx950_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STRIPS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A workgroup holds a tile of C over one share of K; its waves take turns, a chunk each.

    Lane 16 g + r of a wave holds group g of row r, of A and of every strip of B. So a lane
    quantises alone, and 16 bytes of B_shuffle land in the MFMA's registers as they are.
    Gluon's scaled MFMA has no batch axis: the waves pose as rows [strip, wave, 16] of one
    product, and each loads its own chunk into the operand that Gluon takes for a copy.
    """
    WAVES: tl.constexpr = gl.num_warps()
    PADDED: tl.constexpr = triton.next_power_of_2(STRIPS)
    SPAN: tl.constexpr = 128 * WAVES * DEPTH * SPLITS
    split = gl.program_id(2) if SPLITS > 1 else 0
    # Workgroups go to the eight XCDs in turn, so those that share a tile of B lie eight apart.
    tile = gl.program_id(1) * 8 + (gl.program_id(0) & 7)
    if N // (16 * STRIPS) % 8 != 0 and tile >= N // (16 * STRIPS):
        return
    first_row = (gl.program_id(0) >> 3) * BLOCK_M
    first_column = tile * (16 * STRIPS)
    a += first_row.to(gl.int64) * (K // 2)
    codes += first_column.to(gl.int64) * (K // 2)
    scales += _scale_offset((first_column & -32).to(gl.int64), 0, K)
    wave = _thread_in_workgroup() >> 6

    mfma: tl.constexpr = gl.amd.AMDMFMALayout(4, [16, 16, 128], False, [WAVES, 1])
    total = gl.zeros([PADDED * WAVES * 16, BLOCK_M], gl.float32, mfma)
    for turn in range((K + SPAN - 1) // SPAN):
        loaded = ()  # type: tuple
        for step in gl.static_range(DEPTH):
            chunk = ((turn * SPLITS + split) * DEPTH + step) * WAVES + wave
            loaded += (
                _load_chunk(
                    a, codes, scales, chunk, m - first_row, first_column & 16,
                    mfma, K, BLOCK_M, STRIPS, K % SPAN == 0,
                ),
            )  # fmt: skip
        for step in gl.static_range(DEPTH):
            total = _multiply_chunk(loaded[step][0], loaded[step][1], loaded[step][2], total)

    parts = total.reshape(PADDED, WAVES, 16, BLOCK_M).permute(1, 3, 0, 2)
    result, row, column = _sum_parts(parts.reshape(WAVES, BLOCK_M, 16 * PADDED), out.dtype.element_ty, 64)
    out += (split * m.to(gl.int64) + first_row) * N + first_column
    cdna4.buffer_store(result, out, row * N + column, (row < m - first_row) & (column < 16 * STRIPS))


@dataclasses.dataclass(frozen=True)
class Gfx950:
    """The native kernel, with the hardware's FP4 conversion."""

    block_m: int  # 16 or 32
    strips: int  # strips of B in a tile; must divide N / 16
    waves: int  # waves that share K
    depth: int  # chunks that a wave loads before it uses the first
    splits: int = 1  # workgroups that share K; more than one needs the reduce kernel

    def workgroups(self, m: int, n: int) -> int:
        return _cdiv(m, self.block_m) * n // (16 * self.strips) * self.splits

    def build(self, m: int, n: int, k: int) -> Plan:
        if not (gl and cdna4):
            raise RuntimeError("this Triton has no Gluon for CDNA 4")
        constants = (n, k, self.block_m, self.strips, self.depth, self.splits)
        start = _prepare(
            _gfx950_kernel,
            (8 * _cdiv(m, self.block_m), _cdiv(n, 8 * 16 * self.strips), self.splits),
            (torch.int32, torch.uint8, torch.uint8, torch.float32 if self.splits > 1 else torch.bfloat16, m),
            constants,
            num_warps=self.waves,
        )

        def gemm(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), out.data_ptr(), m, *constants)

        return Plan(str(self), _with_reduce(gemm, m, n, self.splits))


# ------------------------------------------------------------------------------------------------
# Hopper: MXFP4 values as bf16
#
# Hopper has no FP4 tensor cores, but bf16 holds every MXFP4 value. The kernels compute C
# transposed, with B decoded in registers. Four lanes share a row of B; lane c holds W words.
# Nibble 4 h + 2 u + p of its word w is decoded to place (u, w, p, c, h) along K, most
# significant first. Order is free inside a sum, so A is put in that order too.
# ------------------------------------------------------------------------------------------------


@_compile_time
def _constraints(types: tl.tuple_type) -> str:
    return ",".join(["=r"] + ["l" if kind.is_ptr() else "r" for kind in types.types])


@_gluon_jit
def _ptx(text: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """Run PTX on scalars. $0 is an int32 result, if the text sets it; operands start at $1."""
    return gl.inline_asm_elementwise(text, _constraints(operands.type), operands, gl.int32, False, 1)


# A barrier that returns whether $1 is set in any thread. The vote shows ptxas that it is uniform.
_SYNC_ANY = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $1, 0;
    bar.red.or.pred set, 0, set;
    vote.sync.any.pred set, set, -1;
    selp.b32 $0, 1, 0, set;
}""")
_WARP_ANY = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $1, 0;
    vote.sync.any.pred set, set, -1;
    selp.b32 $0, 1, 0, set;
}""")


@_gluon_jit
def _pair_mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.int32, True, 1)


@_gluon_jit
def _pair_fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    text: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(text, "=r,r,r,r", [x, y, z], gl.int32, True, 1)


@_gluon_jit
def _pair_larger_magnitude(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    text: tl.constexpr = "max.xorsign.abs.bf16x2 $0, $1, $2;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [x, y], gl.int32, True, 1)


@_gluon_jit
def _unpair(pairs: tl.tensor) -> tl.tensor:
    """The two bf16 values of each pair, along a new last axis."""
    text: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = gl.inline_asm_elementwise(text, "=h,=h,r", [pairs], (gl.bfloat16,) * 2, True, 1)
    return gl.join(low, high)


@_gluon_jit
def _scale_pair(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127) twice over. Byte 0 gives a denormal, and 255 infinity."""
    return gl.maximum(byte * 0x00800080, 0x00400040)


# Rounds the pair $1 to FP4, in units of its scale: $2 is the scale's inverse. A magic number of
# 96 times the value's binade (at least 1) has a last bit worth one FP4 step, so adding it
# rounds to even. $3 turns the value's exponent into that number.
_ROUND_PAIR = tl.constexpr("""{
    .reg .b32 magic, least;
    mov.b32 least, 0x42C042C0;
    and.b32 magic, $1, 0x7F807F80;
    add.s16x2 magic, magic, $3;
    max.s16x2 magic, magic, least;
    fma.rn.bf16x2 $0, $1, $2, magic;
    sub.rn.bf16x2 $0, $0, magic;
}""")


@_gluon_jit
def _in_decoder_order(pairs: tl.tensor) -> tl.tensor:
    """A's `pairs` [P, R, 16 W] as bf16 values [P, 2, R, 16 W]."""
    P: tl.constexpr = pairs.shape[0]
    R: tl.constexpr = pairs.shape[1]
    W: tl.constexpr = pairs.shape[2] // 16
    return _unpair(pairs).reshape(P, R, 4, W, 2, 2, 2).permute(0, 5, 1, 3, 6, 2, 4).reshape(P, 2, R, 16 * W)


@_gluon_jit
def _round_to_mxfp4(pairs: tl.tensor) -> tl.tensor:
    """A's `pairs` as MXFP4 values, `_in_decoder_order`. NaN and Inf stay, and so spoil their row of C."""
    groups = pairs.reshape(pairs.numel // 16, 16)
    largest = gl.reduce(groups, 1, _pair_larger_magnitude)
    byte = _scale_byte(gl.maximum(largest & 0x7FFF, (largest >> 16) & 0x7FFF))[:, None]
    inverse = (254 - byte) * 0x00800080
    to_magic = ((0x42C0 - byte * 0x80) & 0xFFFF) * 0x00010001
    rounded = gl.inline_asm_elementwise(_ROUND_PAIR, "=r,r,r,r", [groups, inverse, to_magic], gl.int32, True, 1)
    return _in_decoder_order(_pair_mul(rounded, _scale_pair(byte)).reshape(pairs.shape))


@_gluon_jit
def _weight_factor(byte: tl.tensor, SMALL: tl.constexpr) -> tl.tensor:
    """What `_decode_words` multiplies by. SMALL promises bytes below 128."""
    if SMALL:
        factor = (byte + 126) * 0x00800080
    else:
        factor = _scale_pair(byte)
        factor = _pair_fma(factor, 0, factor)  # Byte 255 means NaN, and Inf times 0 is that.
    return factor


@_gluon_jit
def _decode_words(words: tl.tensor, factor: tl.tensor, U: tl.constexpr, SMALL: tl.constexpr) -> tl.tensor:
    """Bytes U and U + 2 of each word as bf16, along two new axes (h, p).

    A code `seem` placed as `s000000e em000000` reads as its value times 2^-126. Both nibbles of
    a byte are placed at once, the low one four bits short. A SMALL scale has room for the 2^126.
    """
    signs = words if U else words << 8
    magnitudes = words >> 6 if U else words << 2
    select: tl.constexpr = "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;"
    both = gl.inline_asm_elementwise(select, "=r,r,r", [signs, magnitudes], gl.int32, True, 1)
    PLACE: tl.constexpr = 0x81C081C0 - (1 << 32)
    low, high = (both << 4) & PLACE, both & PLACE
    if not SMALL:
        low, high = _pair_mul(low, 0x7E807E80), _pair_mul(high, 0x7E807E80)
    return gl.join(_unpair(_pair_mul(low, factor)), _unpair(_pair_mul(high, factor)))


@_gluon_jit
def _place_in_c(first_row: tl.tensor, row: tl.tensor, column: tl.tensor, m: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """For rows of this block's columns: their corner in C, the offsets from there, and which exist."""
    first_column = gl.program_id(1) * column.numel
    present = row < m - first_row
    if N % column.numel != 0:
        present = present & (column < N - first_column)
    return first_row.to(gl.int64) * N + first_column, row * N + column, present


@_gluon_jit
def _store_parts(out: tl.tensor, parts: tl.tensor, m: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Write the sum of `parts` [P, BLOCK_M, BLOCK_N] to this block's tile of `out` [M, N], and return it."""
    first_row = gl.program_id(0) * parts.shape[1]
    total, row, column = _sum_parts(parts, out.dtype.element_ty, 32)
    corner, offsets, present = _place_in_c(first_row, row, column, m, N)
    gl.store(out + corner + offsets, total, present)
    return total


def _allocator(rows: int, columns: int) -> Callable[[], Tensor]:
    """The host's quickest way to a new bf16 matrix on the current device."""
    device = triton.runtime.driver.active.get_active_torch_device()
    if _empty_strided_cuda and device.type == "cuda":
        return functools.partial(_empty_strided_cuda, (rows, columns), (columns, 1), torch.bfloat16)
    return functools.partial(torch.empty, rows, columns, dtype=torch.bfloat16, device=device)


def _in_one_launch(start: Callable[..., None], m: int, n: int, *rest: object) -> Multiply:
    new_out = _allocator(m, n)

    def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        out = new_out()
        start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), out.data_ptr(), *rest)
        return out

    return run


# ------------------------------------------------------------------------------------------------
# Hopper, little work: straight from memory to registers
# ------------------------------------------------------------------------------------------------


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


@_gluon_jit
def _own_indices(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Indices into what one thread holds: [1, ROWS, 1, 1, WIDTH] of [warp, row / 8, r, c, column]."""
    layout: tl.constexpr = gl.BlockedLayout(
        [1, ROWS, 1, 1, WIDTH], [1, 1, 8, 4, 1], [gl.num_warps(), 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    return _index(ROWS, 1, 5, layout), _index(WIDTH, 4, 5, layout)


@_gluon_jit
def _of_all_threads(own: tl.tensor) -> tl.tensor:
    """What the threads hold, as one [warp, row, c, column] tensor. Nothing moves."""
    whole = own.broadcast_to(gl.num_warps(), own.shape[1], 8, 4, own.shape[4])
    return whole.reshape(gl.num_warps(), 8 * own.shape[1], 4, own.shape[4])


@_gluon_jit
def _load_in_order(pointers: tl.tensor, text: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Run a load of WIDTH words. ptxas keeps relaxed loads in order; plain ones it may delay past a wait."""
    constraints: tl.constexpr = "=r," * WIDTH + "l," * (WIDTH - 1) + "l"
    return gl.inline_asm_elementwise(text, constraints, [pointers], gl.int32, False, WIDTH)


@_gluon_jit
def _load_direct(source: tl.tuple, step: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """This thread's share of a step of A, B and the scales."""
    a, codes, scales = source
    WARPS: tl.constexpr = gl.num_warps()
    pairs = _load_in_order(a + step * (32 * WARPS), "ld.relaxed.cta.global.v4.b32 {$0, $1, $2, $3}, [$4];", 4)
    words = _load_in_order(codes + step * (128 * WARPS), _LOAD_ONCE, 2)
    scales += _scale_offset(0, step * (2 * WARPS), K)
    scale_bytes = _load_in_order(scales, "ld.relaxed.cta.global.u8 $0, [$1];", 1)
    return pairs, words, scale_bytes


@_gluon_jit
def _multiply_direct(loaded: tl.tuple, total: tl.tensor, large: tl.tensor, SMALL: tl.constexpr) -> tl.tuple:
    """Add a step to `total`.

    SMALL assumes that B's scale bytes are below 128 and A is below 2^122. If not, `large` passes 127.
    """
    pairs, words, scale_bytes = loaded
    WARPS: tl.constexpr = gl.num_warps()
    if SMALL:
        largest = gl.expand_dims(gl.reduce(pairs, 4, _pair_larger_magnitude), 4)
        least = gl.inline_asm_elementwise(_LEAST_BINADE, "=r,r", [largest], gl.int32, True, 1)
        pairs = gl.inline_asm_elementwise(_ROUND_SMALL_PAIR, "=r,r,r", [pairs, least], gl.int32, True, 1)
        values = _in_decoder_order(_of_all_threads(pairs).reshape(WARPS, total.shape[2], 32))
        # The top byte of `least` is 123 or more for a group with a value from 2^122.
        large = gl.maximum(large, gl.maximum(gl.max(scale_bytes), (gl.max(least) >> 24) + 5))
    else:
        values = _round_to_mxfp4(_of_all_threads(pairs).reshape(WARPS, total.shape[2], 32))
    halves = gl.split(values.permute(0, 3, 2, 1))
    words = _of_all_threads(words)
    factor = gl.convert_layout(_of_all_threads(_weight_factor(scale_bytes, SMALL)), words.type.layout, True)
    mma: tl.constexpr = total.type.layout
    for u in gl.static_range(2):
        weights = _decode_words(words, factor, u, SMALL).permute(0, 1, 3, 5, 2, 4)
        weights = weights.reshape(WARPS, total.shape[1], 32)
        total = hopper.mma_v2(
            gl.convert_layout(weights, gl.DotOperandLayout(0, mma, 2), assert_trivial=True),
            gl.convert_layout(halves[u], gl.DotOperandLayout(1, mma, 2), assert_trivial=True),
            total,
        )
    return total, large


@_gluon_jit
def _sum_direct(source: tl.tuple, steps: tl.tensor, K: tl.constexpr, SMALL: tl.constexpr) -> tl.tuple:
    """Every warp's sum over its `steps`, as [warp, BLOCK_M, BLOCK_N]. Loads run ahead of the arithmetic."""
    mma: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    total = gl.zeros([gl.num_warps(), 8 * source[1].shape[1], 8 * source[0].shape[1]], gl.float32, mma)
    large = gl.to_tensor(0)
    SHARED_STEPS: tl.constexpr = K // (64 * gl.num_warps())  # Only some warps have a step after these.
    STEPS: tl.constexpr = (K + 64 * gl.num_warps() - 1) // (64 * gl.num_warps())
    AHEAD: tl.constexpr = 2
    HELD: tl.constexpr = source[0].numel + source[1].numel + source[2].numel  # registers for a step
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


@_gluon_jit(do_not_specialize=["m"])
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
    thread = _ptx("mov.u32 $0, %tid.x;", ()).to(gl.uint32)  # This scalar differs between threads.
    r, quarter = thread >> 2 & 7, thread >> 5 << 2 | thread & 3
    first_column = gl.program_id(1).to(gl.uint32) * BLOCK_N

    row, word = _own_indices(BLOCK_N // 8, 2)
    codes += first_column.to(gl.int64) * (K // 8) + (quarter // 2 * 64 + r * 4 + quarter % 2 * 2)
    codes += _code_offset(8 * row, 0, K) // 4 + word
    scales += _scale_offset(first_column.to(gl.int64), 0, K) + _scale_offset(r, quarter // 2, K)
    scales += _scale_offset(8 * _own_indices(BLOCK_N // 8, 1)[0], 0, K)
    row, pair = _own_indices(BLOCK_M // 8, 8)
    row = gl.minimum(gl.program_id(0) * BLOCK_M + r.to(gl.int32) + 8 * row, m - 1)
    source = (a + 8 * quarter + row.to(gl.int64) * (K // 2) + pair, codes, scales)

    steps = gl.to_tensor(K // (64 * WARPS))
    if K % (64 * WARPS) != 0:  # The vote shows ptxas that a warp's lanes agree.
        steps += _ptx(_WARP_ANY, ((thread < K // 2 % (32 * WARPS)).to(gl.int32),))
    # The cheaper arithmetic is tried first. A block that met a large value writes its tile again.
    parts, large = _sum_direct(source, steps, K, True)
    _store_parts(out, parts, m, N)
    if _ptx(_SYNC_ANY, (large & 0x80,)) != 0:
        _store_parts(out, _sum_direct(source, steps, K, False)[0], m, N)


@dataclasses.dataclass(frozen=True)
class HopperDirect:
    """One launch with the shortest start, for little work. Every block quantises its rows of A."""

    block_m: int  # 8, 16 or 32
    block_n: int  # 16, 32 or 64
    warps: int  # warps that share K

    def build(self, m: int, n: int, k: int) -> Plan:
        constants = (n, k, self.block_m, self.block_n)
        start = _prepare(
            _direct_kernel,
            (_cdiv(m, self.block_m), n // self.block_n, 1),
            (torch.int32, torch.int32, torch.uint8, torch.bfloat16, m),
            constants,
            num_warps=self.warps,
            # Told that registers are plentiful, ptxas issues the loads early.
            maxnreg=min(255, 2048 // self.warps),
        )
        return Plan(str(self), _in_one_launch(start, m, n, m, *constants))


# ------------------------------------------------------------------------------------------------
# Hopper, more work: through shared memory to warpgroup MMAs
#
# The MMA reads A as *slabs*: [BLOCK_M, 32] bf16 with the 64-byte swizzle, four to a chunk.
# The copies are PTX on plain addresses, because Gluon would put barriers between its own.
# ------------------------------------------------------------------------------------------------


@_gluon_jit
def _round_to_slabs(pairs: tl.tensor) -> tl.tensor:
    """A's chunks `pairs` [P, R, 64] as slabs [4 P, R, 32]."""
    values = _round_to_mxfp4(pairs).reshape(2 * pairs.shape[0], pairs.shape[1], 2, 32)
    return values.permute(0, 2, 1, 3).reshape(4 * pairs.shape[0], pairs.shape[1], 32)


@_gluon_jit(do_not_specialize=["m", "chunks", "block_m", "counters"])
def _round_kernel(
    a: tl.tensor,
    slabs: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    row_pairs: tl.tensor,
    chunks: tl.tensor,
    block_m: tl.tensor,
    counters: tl.tensor,
) -> None:
    """A block rounds eight rows by two chunks of A, and writes slabs as shared memory wants them.

    `slabs` is [tile of block_m rows][slab][row][32], with zeros past M and K. Where K is split,
    the blocks also clear the `counters` words of `arrivals`; else that is None.
    """
    # In this order, because the multiply reads B at once, and the launch before ours may be writing it.
    _ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", ())
    first_row = gl.program_id(0) * 8
    layout: tl.constexpr = _row_major_layout([2, 8, 64], 4, gl.num_warps())
    row = first_row + _index(8, 1, 3, layout)
    pair = gl.program_id(1) * 128 + _index(2, 0, 3, layout) * 64 + _index(64, 2, 3, layout)
    pairs = gl.load(a + row.to(gl.int64) * row_pairs + pair, (row < m) & (pair < row_pairs), 0)

    if arrivals is not None:
        grid_rows = gl.num_programs(0).to(gl.int64)
        block = gl.program_id(1) * grid_rows + gl.program_id(0)
        for first in range(128 * block, counters, 128 * grid_rows * gl.num_programs(1)):
            counter = first + gl.arange(0, 128, _row_major_layout([128], 1, gl.num_warps()))
            gl.store(arrivals + counter, 0, counter < counters)

    out_layout: tl.constexpr = _row_major_layout([8, 32, 8], 8, gl.num_warps())
    # Spare room invites the driver to set up much shared memory, which the multiply needs to start beside us.
    room = gl.allocate_shared_memory(gl.bfloat16, [3, 8, 32, 8], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
    room.index(0).store(_round_to_slabs(pairs).reshape(8, 32, 8))
    values = room.index(0).load(out_layout)
    slabs += (first_row & -block_m).to(gl.int64) * chunks * 128 + (first_row & (block_m - 1)) * 32
    slab = gl.program_id(1) * 8 + _index(8, 0, 3, out_layout)
    piece = _index(32, 1, 3, out_layout)
    offsets = slab * block_m * 32 + (piece ^ piece // 8) * 8 + _index(8, 2, 3, out_layout)
    gl.store(slabs + offsets, values, slab < 4 * chunks)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """The sizes that `_staged_kernel` works with. Shared memory holds A, then B, then barriers."""

    n: int
    k: int
    block_m: int
    block_n: int
    parts: int  # sets of warps that share K inside a block
    splits: int  # blocks that share K
    steps: int  # a step is one chunk for each part
    stages: int
    fused: bool
    whole: bool  # no tile reaches past N or K
    a_stage_bytes: int
    b_stage_bytes: int
    b_ring: int
    barriers: int
    shared_bytes: int


_COPY_WEIGHTS = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b32 scale_size;
    setp.ne.b32 wanted, $1, 0;
    shr.u32 scale_size, $2, 2;
    @wanted cp.async.cg.shared.global [$3], [$6], 16, $2;
    @wanted cp.async.cg.shared.global [$4], [$7], 16, $2;
    @wanted cp.async.ca.shared.global [$5], [$8], 4, scale_size;
    cp.async.commit_group;
}""")
_COPY_SLABS = tl.constexpr("""{
    .reg .pred leader;
    elect.sync _|leader, -1;
    setp.ne.and.b32 leader, $1, 0, leader;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [$3], $5;
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$4], $5, [$3];
}""")
_INIT_BARRIER = tl.constexpr("""{
    .reg .pred owner;
    setp.ne.b32 owner, $1, 0;
    @owner mbarrier.init.shared.b64 [$2], 1;
    fence.mbarrier_init.release.cluster;
}""")
_AWAIT_BARRIER = tl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared.b64 done, [$1], $2;
    @!done bra.uni again;
}""")
# Publishes what a warp has written, counts it in at $1, and returns whether the $2 others came before it.
_ARRIVES_LAST = tl.constexpr("""{
    .reg .pred leader, last;
    .reg .b32 earlier;
    mov.b32 earlier, -1;
    bar.warp.sync -1;
    elect.sync _|leader, -1;
    @leader atom.acq_rel.gpu.global.add.u32 earlier, [$1], 1;
    bar.warp.sync -1;
    setp.eq.b32 last, earlier, $2;
    vote.sync.any.pred last, last, -1;
    selp.b32 $0, 1, 0, last;
}""")
# Gluon renamed both of these after Triton 3.6.
_block_barrier: Any = getattr(gl, "barrier", None) or getattr(gl, "thread_barrier", None)
_HAS_REINTERPRET = tl.constexpr(bool(gl) and hasattr(gl.shared_memory_descriptor, "reinterpret"))


@_gluon_jit
def _copy_weights(source: tl.tuple, step: tl.tensor, stage: tl.tensor, place: tl.tuple, T: tl.constexpr) -> None:
    """Start copying this thread's share of a step of B: one group of two rows, and their scales."""
    codes, scales, groups_left, first_step = source
    shared, thread, _, part = place
    THREADS: tl.constexpr = T.b_stage_bytes // 36
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    slot = ring + (thread ^ (thread >> 2 & 6)) * 16  # Swizzled, so that the reads miss each other.
    chunk = (first_step + step) * T.parts
    size = 16 if T.whole else gl.where(groups_left > 4 * chunk, 16, 0)
    codes += chunk * 1024
    operands = (
        gl.cast(step < T.steps, gl.int32), gl.cast(size, gl.int32),
        slot, slot + 16 * THREADS, ring + 32 * THREADS + 4 * thread,
        codes, codes + 8 * T.k, scales + ((chunk + part) >> 1) * 256,
    )  # fmt: skip
    _ptx(_COPY_WEIGHTS, operands)


@_compile_time
def _await_copies(pending: int) -> str:
    return f"cp.async.wait_group {pending}; bar.warp.sync -1;"


@_gluon_jit
def _read_weights(chunk: tl.tensor, stage: tl.tensor, place: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """This lane's words 0, 1 and 2, 3 as two [thread, row, word] tensors, and its two scales."""
    shared, thread, _, _ = place
    THREADS: tl.constexpr = T.b_stage_bytes // 36
    ring = shared + T.b_ring + stage * T.b_stage_bytes
    copier = (thread & -32) + (thread & 3) * 8 + (thread >> 2 & 7)
    _ptx(_await_copies(T.stages - 1), ())
    scale_bytes = _ptx("ld.shared.b32 $0, [$1];", (ring + 32 * THREADS + 4 * copier,))
    layout: tl.constexpr = gl.BlockedLayout([1], [32], [THREADS // 32], [0])
    slot = gl.zeros([THREADS], gl.int32, layout) + (ring + (copier ^ (thread & 3) * 2) * 16)
    load: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    top = gl.inline_asm_elementwise(load, "=r,=r,=r,=r,r", [slot], (gl.int32,) * 4, False, 1)
    low = gl.inline_asm_elementwise(load, "=r,=r,=r,=r,r", [slot + 16 * THREADS], (gl.int32,) * 4, False, 1)
    return (
        gl.join(gl.join(top[0], low[0]), gl.join(top[1], low[1])),
        gl.join(gl.join(top[2], low[2]), gl.join(top[3], low[3])),
        scale_bytes >> (chunk & 1) * 16,
    )


@_gluon_jit
def _copy_slabs(
    a: tl.tensor, step: tl.tensor, stage: tl.tensor, wanted: tl.tensor, place: tl.tuple, T: tl.constexpr
) -> None:
    """One thread starts copying a step of rounded A. The stage's barrier counts the bytes."""
    shared, _, warp, _ = place
    operands = (
        (wanted & (warp == 0)).to(gl.int32),
        shared + stage * T.a_stage_bytes,
        shared + T.barriers + 8 * stage,
        a + step * (T.a_stage_bytes // 2),
        gl.to_tensor(T.a_stage_bytes),
    )
    _ptx(_COPY_SLABS, operands)


@_gluon_jit
def _load_pairs(a: tl.tensor, m: tl.tensor, step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A step of unrounded A as [part, row, 64]. Four lanes hold a row's four groups, or parts of them."""
    WIDTH: tl.constexpr = min(max(T.block_m * 32 // T.block_n, 4), 16)
    layout: tl.constexpr = _row_major_layout([T.parts, T.block_m, 64], WIDTH, gl.num_warps())
    row = gl.program_id(0) * T.block_m + _index(T.block_m, 1, 3, layout)
    pair = (step * T.parts + _index(T.parts, 0, 3, layout)) * 64 + _index(64, 2, 3, layout)
    present = row < m if T.whole else (row < m) & (pair < T.k // 2)
    return gl.load(a + row.to(gl.int64) * (T.k // 2) + pair, present, 0)


@_gluon_jit
def _store_slabs(slabs: "gl.shared_memory_descriptor", step: tl.constexpr, pairs: tl.tensor, T: tl.constexpr) -> None:
    ROWS: tl.constexpr = 4 * T.parts * T.block_m
    shape: tl.constexpr = [T.shared_bytes // T.a_stage_bytes, ROWS, 32]
    if _HAS_REINTERPRET:
        stages = slabs.reinterpret(gl.bfloat16, shape, slabs.layout)
    else:
        stages = slabs._reinterpret(gl.bfloat16, shape, slabs.layout)
    stages.index(step).store(_round_to_slabs(pairs).reshape(ROWS, 32))


@_gluon_jit
def _staged_step(
    total: tl.tensor,
    weights: tl.tuple,
    progress: tl.tuple,
    slabs: "gl.shared_memory_descriptor",
    a: tl.tensor,
    source: tl.tuple,
    place: tl.tuple,
    T: tl.constexpr,
    SMALL: tl.constexpr,
) -> tl.tuple:
    """Multiply one step, and meanwhile refill the rings and read the next step's weights.

    Also returns whether any of the block's next scales is too large for the SMALL decoder.
    """
    step, stage, phase = progress
    shared, _, _, part = place
    WARPS: tl.constexpr = gl.num_warps()
    mma: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, T.block_m, 16])
    next_stage = 0 if stage == T.stages - 1 else stage + 1
    word_layout: tl.constexpr = weights[0].type.layout
    is_low = _index(2, 1, 3, word_layout) == 1
    factor = gl.where(is_low, _weight_factor(weights[2] >> 8 & 0xFF, SMALL), _weight_factor(weights[2] & 0xFF, SMALL))
    first_slab = ((step if T.fused else stage) * T.parts + part) * 4
    for i in gl.static_range(4):
        values = _decode_words(weights[i % 2], factor, i // 2, SMALL).reshape(WARPS, 8, 4, 2, 2, 2, 2)
        values = values.permute(0, 3, 1, 4, 6, 2, 5).reshape(16 * WARPS, 32)
        values = gl.convert_layout(values, gl.DotOperandLayout(0, mma, 2), assert_trivial=True)
        if i == 0 and not T.fused:
            _ptx(_AWAIT_BARRIER, (shared + T.barriers + 8 * stage, phase))
        total = hopper.warpgroup_mma(values, slabs.index(first_slab + i).permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(2, deps=[total]))
        if i == 0:
            _copy_weights(source, step + T.stages, stage, place, T)
            following = _read_weights((source[3] + step + 1) * T.parts + part, next_stage, place, T)
        if i == 1:
            # Only this step's MMAs are in flight now, so the last step's slabs are free.
            large = _ptx(_SYNC_ANY, (following[2] & 0x8080,))
            if not T.fused and T.stages < T.steps:
                ahead = step + T.stages - 1
                free = T.stages - 1 if stage == 0 else stage - 1
                _copy_slabs(a, ahead, free, (step > 0) & (ahead < T.steps), place, T)
    return total, following, (step + 1, next_stage, phase ^ 1 if next_stage == 0 else phase), large


@_gluon_jit
def _add_splits(
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    share: tl.tensor,
    m: tl.tensor,
    warp: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Help to add a tile of `partials` [splits, M, N] into C. This block has just written its `share`.

    Warp w holds the same piece of the tile in every split. The last of those to arrive adds that
    piece, always in one order. Nobody waits, so the blocks need not run at the same time.
    """
    arrivals += (gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)) * gl.num_warps() + warp
    if _ptx(_ARRIVES_LAST, (arrivals, gl.to_tensor(T.splits - 1))) != 0:
        # A band has some rows for every warp, and few enough that its loads do not spill.
        ROWS: tl.constexpr = min(T.block_m, max(16384 // (T.block_n * triton.next_power_of_2(T.splits)), 8 * T.parts))
        layout: tl.constexpr = share.type.layout
        row, column = _index(ROWS, 1, 3, layout), _index(T.block_n, 2, 3, layout)
        for band in range(T.block_m // ROWS):
            corner, offsets, present = _place_in_c(gl.program_id(0) * T.block_m + band * ROWS, row, column, m, T.n)
            total = gl.load(partials + corner + offsets, present, cache_modifier=".cg")
            for split in gl.static_range(1, T.splits):
                other = partials + (m.to(gl.int64) * T.n * split + corner)
                total += gl.load(other + offsets, present, cache_modifier=".cg")
            gl.store(out + corner + offsets, total.to(gl.bfloat16), present)


@_gluon_jit(do_not_specialize=["m"])
def _staged_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    m: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A block holds a tile of C over one share of K. Its warps form `parts` that share that again.

    A warp holds 16 rows of B: eight from each of two strips, whose scales lie side by side.
    It copies them through a ring of its own. Lane 4 r + c decodes group c of two of the rows.
    A's slabs serve all warps of a part. They come through a ring from `_round_kernel`, which
    may still be running; or, if `fused`, the block rounds its whole share of A first.
    `partials` and `arrivals` are touched only where blocks share K.
    """
    if not T.fused:  # B is read before this kernel's own wait, so no older copy of it may linger in L1.
        _ptx("fence.acquire.gpu;", ())
    elif T.splits > 1:
        _ptx("griddepcontrol.launch_dependents;", ())
    slab_shape: tl.constexpr = [T.shared_bytes // (64 * T.block_m), T.block_m, 32]
    slabs = gl.allocate_shared_memory(gl.bfloat16, slab_shape, gl.NVMMASharedLayout(64, 16))
    shared = _ptx("mov.u32 $0, global_smem;", ())
    # These scalars differ between threads. The shuffle tells ptxas that `warp` is uniform.
    thread = _ptx("mov.u32 $0, %tid.x;", ())
    warp = _ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", (thread >> 5,))
    part = (warp.to(gl.uint32) // (T.block_n // 16)).to(gl.int32) if T.parts > 1 else gl.to_tensor(0)
    place = (shared, thread, warp, part)

    first_step = gl.program_id(2) * T.steps
    block_column = (gl.program_id(1) * T.block_n + (thread & (2 * T.block_n - 64)) // 2).to(gl.int64)
    column, group = (thread >> 2 & 8) + (thread & 7), thread >> 3 & 3
    source = (
        codes + block_column * (T.k // 2) + _code_offset(column, 4 * part + group, T.k),
        scales + block_column * ((T.k + 255) // 256 * 8) + _scale_offset(column, group, T.k),
        gl.where(block_column < T.n, T.k // 32 - 4 * part - group, 0),
        first_step,
    )

    loaded = ()  # type: tuple
    for step in gl.static_range(T.steps if T.fused else 0):
        loaded += (_load_pairs(a, m, first_step + step, T),)
    if not T.fused or m > 0:  # Always so. The branch keeps A's loads ahead of the flood of B.
        for stage in gl.static_range(T.stages):
            _copy_weights(source, stage, stage, place, T)
    if T.fused:
        for step in gl.static_range(T.steps):
            _store_slabs(slabs, step, loaded[step], T)
        hopper.fence_async_shared()
        _block_barrier()
    else:
        _ptx(_INIT_BARRIER, ((thread < T.stages).to(gl.int32), shared + T.barriers + 8 * thread))
        _ptx("bar.warp.sync -1; griddepcontrol.wait;", ())
        a += (gl.program_id(0).to(gl.int64) * gl.num_programs(2) * T.steps + first_step) * (T.a_stage_bytes // 2)
        for stage in gl.static_range(T.stages):
            _copy_slabs(a, stage, stage, stage < T.steps, place, T)

    weights = _read_weights(first_step * T.parts + part, 0, place, T)
    large = _ptx(_SYNC_ANY, (weights[2] & 0x8080,))
    mma: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, T.block_m, 16])
    total = hopper.warpgroup_mma_init(gl.zeros([16 * gl.num_warps(), T.block_m], gl.float32, mma))
    progress = (gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    # The cheaper decoder serves until the block meets a large scale; the general one takes over.
    while (progress[0] < T.steps) & (large == 0):
        total, weights, progress, large = _staged_step(total, weights, progress, slabs, a, source, place, T, True)
    while progress[0] < T.steps:
        total, weights, progress, large = _staged_step(total, weights, progress, slabs, a, source, place, T, False)

    parts = hopper.warpgroup_mma_wait(0, deps=[total]).reshape(T.parts, T.block_n // 32, 2, 2, 8, T.block_m)
    parts = parts.permute(0, 5, 1, 3, 2, 4).reshape(T.parts, T.block_m, T.block_n)
    if T.splits == 1:
        _store_parts(out, parts, m, T.n)
    else:
        share = _store_parts(partials + gl.program_id(2).to(gl.int64) * m * T.n, parts, m, T.n)
        if not T.fused:  # Else no launch came first to clear `arrivals`, and the reduce kernel follows.
            _add_splits(out, partials, arrivals, share, m, warp, T)


_HOPPER_SHARED_BYTES = 227 * 1024
_HOPPER_MULTIPROCESSORS = 132


@dataclasses.dataclass(frozen=True)
class HopperStaged:
    """Warpgroup MMAs, in at most two overlapping launches."""

    block_m: int  # 8 to 256
    block_n: int  # 64, 128 or 256
    parts: int  # sets of block_n / 16 warps that share K inside a block
    splits: int  # blocks that share K
    stages: int  # steps that the rings hold
    fused: bool  # each block rounds its share of A, which must fit in shared memory

    @property
    def warps(self) -> int:
        return self.parts * self.block_n // 16

    def tiling(self, n: int, k: int) -> _Tiling:
        span = 128 * self.parts * self.splits
        steps = _cdiv(k, span)
        a_stage, b_stage = 256 * self.parts * self.block_m, 36 * 32 * self.warps
        b_ring = a_stage * (steps if self.fused else self.stages)
        sum_bytes = self.parts * self.block_m * self.block_n * (4 if span > 128 else 2)
        barriers = max(b_ring + self.stages * b_stage, sum_bytes)
        if _cdiv(n, self.block_n) * self.splits <= _HOPPER_MULTIPROCESSORS:
            # Over half of the shared memory, or early launches pile up on a few multiprocessors.
            barriers = max(barriers, _HOPPER_SHARED_BYTES // 2 + 512)
        unit = a_stage if self.fused else 64 * self.block_m
        shared_bytes = _cdiv(barriers + (0 if self.fused else 8 * self.stages), unit) * unit
        whole = k % span == 0 and n % self.block_n == 0
        return _Tiling(
            n, k, self.block_m, self.block_n, self.parts, self.splits, steps, self.stages, self.fused, whole,
            a_stage, b_stage, b_ring, barriers, shared_bytes,
        )  # fmt: skip

    def build(self, m: int, n: int, k: int) -> Plan:
        tiling = self.tiling(n, k)
        constant = _Tiling(*map(tl.constexpr, vars(tiling).values()))
        a_type = torch.int32 if self.fused else torch.bfloat16
        start = _prepare(
            _staged_kernel,
            (_cdiv(m, self.block_m), _cdiv(n, self.block_n), self.splits),
            (a_type, torch.uint8, torch.uint8, torch.bfloat16, torch.float32, torch.int32, m),
            (constant,),
            tiling.shared_bytes,
            num_warps=self.warps,
            launch_pdl=not self.fused,
        )
        if not self.fused:
            return Plan(str(self), self._after_rounding(start, constant, m, tiling))
        if self.splits > 1:
            return Plan(str(self), self._before_reducing(start, constant, m, n))
        return Plan(str(self), _in_one_launch(start, m, n, 0, 0, m, constant))

    def _after_rounding(self, start: Callable[..., None], constant: _Tiling, m: int, tiling: _Tiling) -> Multiply:
        """One allocation holds the slabs, then any partials and their counters."""
        n, block_m, row_tiles = tiling.n, self.block_m, _cdiv(m, self.block_m)
        chunks = tiling.steps * self.parts * self.splits
        counters = row_tiles * _cdiv(n, self.block_n) * self.warps if self.splits > 1 else 0
        partials_at = row_tiles * block_m * chunks * 256
        arrivals_at = partials_at + (4 * self.splits * m * n if self.splits > 1 else 0)
        new_out, new_scratch = _allocator(m, n), _allocator(1, arrivals_at // 2 + 2 * counters)
        row_pairs, grid = tiling.k // 2, (row_tiles * block_m // 8, _cdiv(chunks, 2), 1)
        pointers = (torch.int32, torch.bfloat16, torch.int32 if counters else None)
        example = (*pointers, m, row_pairs, chunks, block_m, counters)
        start_round = _prepare(_round_kernel, grid, example, (), num_warps=4, launch_pdl=True)

        def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            out, scratch = new_out(), new_scratch()
            slabs = scratch.data_ptr()
            partials, arrivals = slabs + partials_at, slabs + arrivals_at
            start_round(a.data_ptr(), slabs, arrivals, m, row_pairs, chunks, block_m, counters)
            start(slabs, codes.data_ptr(), scales.data_ptr(), out.data_ptr(), partials, arrivals, m, constant)
            return out

        return run

    def _before_reducing(self, start: Callable[..., None], constant: _Tiling, m: int, n: int) -> Multiply:
        size, splits = m * n, self.splits
        new_out, new_scratch = _allocator(m, n), _allocator(splits, 2 * size)
        grid, example = (_cdiv(size, _REDUCE_BLOCK), 1, 1), (torch.float32, torch.bfloat16, size)
        start_reduce = _prepare(_reduce_kernel, grid, example, (splits, _REDUCE_BLOCK, True), launch_pdl=True)

        def run(a: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            out, scratch = new_out(), new_scratch()
            partials = scratch.data_ptr()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), 0, partials, 0, m, constant)
            start_reduce(partials, out.data_ptr(), size, splits, _REDUCE_BLOCK, True)
            return out

        return run


# ------------------------------------------------------------------------------------------------
# The choice of tiles. `mxfp4mm tune` prints rows for the tables; Hopper's are from an H100.
# ------------------------------------------------------------------------------------------------

HopperConfig = HopperDirect | HopperStaged
Config = Portable | Aiter | Gfx950 | HopperConfig

GFX950_TABLE: dict[Shape, Gfx950 | Aiter] = {
    (4, 2880, 512): Gfx950(block_m=16, strips=1, waves=4, depth=1),
    (16, 2112, 7168): Gfx950(block_m=16, strips=6, waves=4, depth=1, splits=14),
    (32, 4096, 512): Gfx950(block_m=16, strips=2, waves=4, depth=1),
    (32, 2880, 512): Gfx950(block_m=16, strips=1, waves=4, depth=1),
    (64, 7168, 2048): Gfx950(block_m=16, strips=7, waves=8, depth=2),
    (256, 3072, 1536): Gfx950(block_m=32, strips=6, waves=4, depth=3),
    (8, 2112, 7168): Gfx950(block_m=16, strips=6, waves=4, depth=1, splits=14),
    (16, 3072, 1536): Gfx950(block_m=16, strips=1, waves=4, depth=3),
    (64, 3072, 1536): Gfx950(block_m=16, strips=3, waves=4, depth=3),
    (256, 2880, 512): Gfx950(block_m=32, strips=6, waves=4, depth=1),
}

HOPPER_TABLE: dict[Shape, HopperConfig] = {
    (4, 2880, 512): HopperDirect(block_m=8, block_n=16, warps=8),
    (16, 2112, 7168): HopperDirect(block_m=16, block_n=16, warps=16),
    (32, 4096, 512): HopperDirect(block_m=16, block_n=32, warps=8),
    (32, 2880, 512): HopperDirect(block_m=16, block_n=32, warps=8),
    (64, 7168, 2048): HopperStaged(block_m=64, block_n=64, parts=2, splits=1, stages=3, fused=False),
    (256, 3072, 1536): HopperStaged(block_m=128, block_n=64, parts=1, splits=1, stages=4, fused=False),
    (8, 2112, 7168): HopperDirect(block_m=8, block_n=16, warps=16),
    (16, 3072, 1536): HopperDirect(block_m=16, block_n=32, warps=8),
    (64, 3072, 1536): HopperStaged(block_m=32, block_n=64, parts=2, splits=1, stages=3, fused=False),
    (256, 2880, 512): HopperStaged(block_m=128, block_n=64, parts=1, splits=1, stages=4, fused=False),
}

# For any other GPU. We have measured none.
PORTABLE_TABLE: dict[Shape, Portable] = {}

_GFX950_COMPUTE_UNITS = 256


def hopper_candidates(m: int, n: int, k: int) -> Iterator[HopperConfig]:
    """The configs worth timing for a shape."""
    tallest = _power_of_two(m, 8, 256)
    for block_m, block_n, warps in itertools.product((8, 16, 32), (16, 32, 64), (8, 16)):
        if tallest // 4 <= block_m <= tallest and 64 * warps <= max(k, 512) and block_m * block_n * warps <= 8192:
            yield HopperDirect(block_m, block_n, warps)
    for block_m, (block_n, parts), splits, stages, fused in itertools.product(
        sorted({max(tallest // 4, 8), max(tallest // 2, 8), tallest}),
        ((64, 1), (64, 2), (64, 4), (128, 1), (128, 2), (256, 1)),
        range(1, 9),
        (3, 4, 6),
        (False, True),
    ):
        config = HopperStaged(block_m, block_n, parts, splits, stages, fused)
        tiling = config.tiling(n, k)
        blocks = _cdiv(m, block_m) * _cdiv(n, block_n) * splits
        if (
            tiling.shared_bytes <= _HOPPER_SHARED_BYTES
            and (block_m <= 64 or config.warps <= 8)  # The sums must fit in registers.
            and stages <= max(tiling.steps, 3)
            and (splits == 1 or blocks <= 3 * _HOPPER_MULTIPROCESSORS)
            and (splits - 1) * tiling.steps * parts * 128 < k
            and not (fused and (block_m > 32 or tiling.steps * max(32 * block_m // block_n, 4) > 64))
        ):
            yield config


def _direct_cost(config: HopperDirect, m: int, n: int, k: int) -> tuple[float, float]:
    """The time that more work would not change, and the time of the arithmetic."""
    warps_in_turn = config.warps * _cdiv(_cdiv(m, config.block_m) * n // config.block_n, _HOPPER_MULTIPROCESSORS)
    step = max(warps_in_turn * (config.block_n + 1.8 * config.block_m) / 880, 0.77)
    final_sum = warps_in_turn * config.block_m * config.block_n / 14e3
    return 4.1, _cdiv(k, 64 * config.warps) * step + final_sum


def _staged_cost(config: HopperStaged, m: int, n: int, k: int) -> tuple[float, float]:
    """As `_direct_cost`."""
    tiling, tile = config.tiling(n, k), config.block_m * config.block_n
    fixed = (2.0 if config.fused else 3.7) + 0.63 * config.stages
    if config.splits > 1:
        fixed += config.splits * m * n / 730e3 + (2.9 if config.fused else 1.3 + config.splits * tile / 14e3)
    blocks = _cdiv(m, config.block_m) * _cdiv(n, config.block_n) * config.splits
    waves = _cdiv(blocks, _HOPPER_MULTIPROCESSORS)
    # Blocks that share a multiprocessor hide each other's latencies.
    by_registers = 2048 // (config.warps * (72 + config.block_m // 2))
    together = max(min(_HOPPER_SHARED_BYTES // tiling.shared_bytes, by_registers, waves), 1)
    instructions = (0.12 + config.block_m / 1200) * config.warps / 4
    step_bytes = (tiling.a_stage_bytes + tiling.b_stage_bytes) * min(blocks, _HOPPER_MULTIPROCESSORS)
    from_l2 = step_bytes / (48e6 if m <= 512 else 24e6)
    latency = 0.23 / (config.stages - 1) / together
    rounding = config.parts * config.block_m / 220 if config.fused else 0
    start_and_end = (0.72 + 0.075 * config.warps + config.parts * tile / 13e3) / together
    return fixed, waves * (start_and_end + tiling.steps * (instructions + from_l2 + latency + rounding))


def hopper_estimate(config: HopperConfig, m: int, n: int, k: int) -> float:
    """A rough time in microseconds. The constants are fitted to rank configs as an H100 does."""
    if isinstance(config, HopperDirect):
        fixed, computing = _direct_cost(config, m, n, k)
    else:
        fixed, computing = _staged_cost(config, m, n, k)
    loading = n * k / 5e6
    return fixed + max(computing, loading) + 0.21 * min(computing, loading)


@functools.lru_cache(maxsize=1024)
def _hopper_heuristic(m: int, n: int, k: int) -> HopperConfig:
    return min(hopper_candidates(m, n, k), key=lambda config: hopper_estimate(config, m, n, k))


def choose_hopper(m: int, n: int, k: int) -> HopperConfig:
    """M counts by its power of two, so that a server compiles few kernels."""
    return HOPPER_TABLE.get((m, n, k)) or _hopper_heuristic(_power_of_two(m, 8, 4096), n, k)


def choose_gfx950(m: int, n: int, k: int) -> Gfx950 | Aiter:
    """aiter takes the shapes that the table gives to no native kernel, if it can."""
    if isinstance(GFX950_TABLE.get((m, n, k)), Gfx950) or not Aiter.serves(m, n, k):
        return native_gfx950(m, n, k)
    return Aiter()


def native_gfx950(m: int, n: int, k: int) -> Gfx950:
    """The table's entry, else the widest tile that leaves no compute unit idle, else a split of a long K."""
    if isinstance(config := GFX950_TABLE.get((m, n, k)), Gfx950):
        return config
    block_m = 16 if m <= 64 else 32
    tiles = _power_of_two(_cdiv(m, block_m), 1, 256) * n // 16
    if tiles < _GFX950_COMPUTE_UNITS and k >= 4096:
        return Gfx950(block_m, strips=4, waves=4, depth=1, splits=min(k // 512, 14))
    strips = next((strips for strips in (4, 2) if tiles >= strips * _GFX950_COMPUTE_UNITS), 1)
    waves = _power_of_two(k // 128, 1, 8 if strips == 1 else 4)
    return Gfx950(block_m, strips, waves, depth=min(_cdiv(k, 128 * waves), 2))


def choose_portable(m: int, n: int, k: int, scaled_dot: bool = False) -> Portable:
    """K is split where it is long and the tiles are few."""
    if (m, n, k) in PORTABLE_TABLE and not scaled_dot:
        return PORTABLE_TABLE[m, n, k]
    if _INTERPRETED:  # Its time goes by the number of tiles.
        block_m, block_n, block_k = _power_of_two(m, 16, 128), 256, 512
    else:
        block_m, block_n, block_k = _power_of_two(m, 16, 32), 64, 256 if scaled_dot else 128
    few_tiles = _power_of_two(_cdiv(m, block_m), 1, 256) * _cdiv(n, block_n) < 256
    splits = min(max(k // 1024, 1), 8) if few_tiles else 1
    return Portable(block_m, block_n, block_k, 4, splits, scaled_dot)


# ------------------------------------------------------------------------------------------------
# First contact: the gfx950 kernel has to agree with the portable one before it is used
# ------------------------------------------------------------------------------------------------


def _is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured: torch then refuses to tell a generator's offset."""
    try:
        torch.Generator(device).get_offset()
    except RuntimeError:
        return device.type == "cuda"
    return False


def _probe(device: torch.device, m: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random inputs whose scales differ between rows and groups."""
    draw: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    a = torch.randn((m, k // 32, 32), dtype=torch.bfloat16, **draw)
    a *= 1 << torch.randint(0, 4, (m, k // 32, 1), **draw)
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, **draw)
    scales = torch.randint(121, 126, padded_scale_shape(n, k), dtype=torch.uint8, **draw)
    return a.reshape(m, k), codes, scales


@functools.cache
def _gfx950_fault(device: torch.device, config: Gfx950, n: int, k: int) -> str:
    """Why this compiled kernel must not be used, or "". M is a run-time argument of it."""
    m = config.block_m + 1
    inputs = _probe(device, m, n, k)
    try:
        native = config.build(m, n, k)
    except Exception as error:  # The compiler's stages raise many types.
        fault = f"does not compile: {error}"
    else:
        expected = choose_portable(m, n, k, scaled_dot=True).build(m, n, k).run(*inputs)
        wrong = int((~torch.isclose(native.run(*inputs).float(), expected.float(), 1e-2, 1e-2)).sum())
        fault = f"differs from the portable kernel in {wrong} of {m * n} elements" if wrong else ""
    if fault:
        fault = f"{config} for N={n}, K={k} {fault}"
        warnings.warn(f"mxfp4mm: using the portable kernel, because {fault}", stacklevel=2)
    return fault


# ------------------------------------------------------------------------------------------------
# Dispatch
# ------------------------------------------------------------------------------------------------

DIMENSION_LIMIT = 1 << 20  # N and K stay below this, so that offsets inside a tile fit 32 bits.
CODE_TYPES = (torch.uint8, getattr(torch, "float4_e2m1fn_x2", torch.uint8))
SCALE_TYPES = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))

Names = tuple[str, str, str]  # what the caller calls the three tensors, for error messages
_TASK_NAMES = ("A", "B_shuffle", "B_scale_sh")

_MOST_PLANS = 4096
_plans: dict[tuple, Plan] = {}
_checked_gfx950: set[tuple] = set()
_planning = threading.Lock()


def require_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raise a TypeError that names the argument, unless it is a tensor of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def _validate(a: Tensor, codes: Tensor, scales: Tensor, names: Names) -> Shape:
    a_name, codes_name, scales_name = names
    for name, tensor, dtypes in zip(
        names, (a, codes, scales), ((torch.bfloat16,), CODE_TYPES, SCALE_TYPES), strict=True
    ):
        require_tensor(name, tensor, dtypes)
        if tensor.dim() != 2:
            raise ValueError(f"{name} must have 2 dimensions, got shape {list(tensor.shape)}")
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device}, but {a_name} is on {a.device}")
    if a.device.type not in ("cpu", "cuda", "xpu"):
        raise ValueError(f"{a_name} is on {a.device}, where there is no kernel")
    (m, k), n = a.shape, codes.shape[0]
    if 2 * codes.shape[1] != k:
        raise ValueError(f"{a_name} has K={k}, but {codes_name} {list(codes.shape)} has K={2 * codes.shape[1]}")
    if any(size % 64 or not 0 < size < DIMENSION_LIMIT for size in (n, k)):
        raise ValueError(f"{codes_name} has N={n}, K={k}; both must be multiples of 64, from 64 to below 2^20")
    if scales.shape != padded_scale_shape(n, k):
        raise ValueError(f"{scales_name} must be {list(padded_scale_shape(n, k))}, got {list(scales.shape)}")
    return m, n, k


def architecture_of(device: torch.device) -> str:
    """ROCm devices call themselves "cuda" too, so this asks Triton. `device` must be current."""
    if device.type == "cpu":
        return "cpu"
    target = triton.runtime.driver.active.get_current_target()
    return f"{target.backend}:{target.arch}"


def _build_plan(device: torch.device, m: int, n: int, k: int) -> tuple[Plan, bool]:
    """A plan, and whether it is the one to keep."""
    if m == 0:
        return Plan("empty", lambda a, codes, scales: a.new_empty((0, n))), True
    architecture = architecture_of(device)
    if architecture == "cpu" and not _INTERPRETED:
        return Plan("torch", _multiply_in_torch), True
    if architecture == "cuda:90" and gl and hopper and not _INTERPRETED:
        return choose_hopper(m, n, k).build(m, n, k), True
    if architecture != "hip:gfx950" or _INTERPRETED:
        return choose_portable(m, n, k).build(m, n, k), True

    config = choose_gfx950(m, n, k)
    if isinstance(config, Aiter):
        return config.build(m, n, k), True
    portable = choose_portable(m, n, k, scaled_dot=True).build(m, n, k)
    kernel = (device, config, n, k)
    if kernel not in _checked_gfx950 and _is_capturing(device):
        return portable._replace(fallback="the native kernel cannot be checked during a graph capture"), False
    fault = _gfx950_fault(*kernel)
    _checked_gfx950.add(kernel)
    return portable._replace(fallback=fault) if fault else config.build(m, n, k), True


def plan_for(a: Tensor, codes: Tensor, scales: Tensor, names: Names = _TASK_NAMES) -> Plan:
    """The plan for these arguments. It depends on their shapes, types and device, and nothing else."""
    try:
        index = a.get_device()
        key: tuple = (
            a.shape, codes.shape, scales.shape, a.dtype, codes.dtype, scales.dtype,
            index, codes.get_device(), scales.get_device(),
        )  # fmt: skip
        if index < 0:  # Indices are quicker to compare than devices, but do not tell the CPU from "meta".
            key += (a.device, codes.device, scales.device)
        return _plans[key]
    except (KeyError, AttributeError):
        pass
    shape = _validate(a, codes, scales, names)
    with _planning, torch.accelerator.device_index(a.device.index):
        plan, keep = _build_plan(a.device, *shape)
        if len(_plans) >= _MOST_PLANS:
            del _plans[next(iter(_plans))]
        if keep:
            _plans[key] = plan
    return plan


def _dense(tensor: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time from contiguous memory."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return plain.clone(memory_format=torch.contiguous_format)


def multiply(a: Tensor, codes: Tensor, scales: Tensor, names: Names = _TASK_NAMES) -> Tensor:
    """A new bf16 C [M, N], from A, B_shuffle and B_scale_sh."""
    run = plan_for(a, codes, scales, names).run
    if (
        a.is_cuda
        and a.get_device() == torch.cuda.current_device()
        and a.is_contiguous() and codes.is_contiguous() and scales.is_contiguous()
        and (a.data_ptr() | codes.data_ptr() | scales.data_ptr()) % 16 == 0
    ):  # fmt: skip
        return run(a, codes, scales)  # The usual call spares the host the steps below.
    with torch.accelerator.device_index(a.device.index):
        return run(_dense(a), _dense(codes), _dense(scales))


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """The leaderboard's entry point: `data` is (A, B, B_q, B_shuffle, B_scale_sh)."""
    a, _, _, codes, scales = data
    return multiply(a, codes, scales)
