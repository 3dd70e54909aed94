#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""C = dequant(quant(A)) @ dequant(B).T for bf16 A and preshuffled MXFP4 B, summed in fp32.

Sections, in order: formats; the portable kernel; the route through aiter; helpers for Gluon;
the gfx950 kernel; the choice of tiles; first contact and the race; the way to Hopper; dispatch.

Terms: a *group* is 32 values along K that share a scale, a *chunk* is four groups, and a
*strip* is 16 rows of B. A *word* holds eight 4-bit codes and a *pair* two bf16 values, both in
32 bits. A *config* is a kernel with its tile sizes, and a *plan* is a config built for a shape.
"""

import dataclasses
import functools
import os
import statistics
import threading
import warnings
from collections.abc import Callable, Sequence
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
    _empty_strided_cuda = None

gluon_jit = gluon.jit if gl else triton.jit
compile_time = gluon.constexpr_function if gl else triton.constexpr_function

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_WRITE_THROUGH = tl.constexpr(".wt")  # On gfx950 this spares the L2's write-back at a kernel's end.

Shape = tuple[int, int, int]
Multiply = Callable[..., Tensor]  # of A, the codes, the scales and perhaps a bias
Gemm = Callable[..., None]  # of the same, and writes to its fourth argument


class Plan(NamedTuple):
    """`run(A, B_shuffle, B_scale_sh)` for one shape. `fallback` says why a faster path is off."""

    path: str
    run: Multiply
    fallback: str = ""


def cdiv(x: int, y: int) -> int:
    return -(-x // y)


def power_of_two(x: int, lowest: int, highest: int) -> int:
    """The least power of two that covers `x`, kept within the bounds."""
    return min(max(1 << (x - 1).bit_length(), lowest), highest)


def is_power_of_two(x: int, lowest: int = 1) -> bool:
    return x >= lowest and x & (x - 1) == 0


def require_config(config: object, **fields: tuple[bool, str]) -> None:
    """Refuse a config that would give wrong answers. Each field comes with whether it is fit, and what is."""
    for field, (is_fit, fit) in fields.items():
        if not is_fit:
            raise ValueError(f"{config} cannot serve this shape: {field} must be {fit}")


def compile_launcher(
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
    """Row-major codes [R, K/2] and scales [R, K/32] of `x` [R, K], by the steps of `encode`."""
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
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=codes.device)
    signed = torch.cat([magnitudes, -magnitudes])
    values = torch.cartesian_prod(signed, signed).flip(1).index_select(0, codes.flatten().int())
    return values.view(*scales.shape, 32).mul_(_scale_values(scales)[:, :, None]).flatten(1)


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
    return cdiv(rows, 256) * 256, cdiv(k, 256) * 8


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


def multiply_in_torch(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    rounded: Callable[[Tensor], Tensor] = lambda rows: dequantize(*quantize(rows)),
) -> Tensor:
    """The CPU path. It decodes a few rows of A and B at a time, to hold no full copy of either."""
    (m, k), n, rows = a.shape, codes.shape[0], 256
    codes, scales = codes.view(torch.uint8), unshuffle_scales(scales.view(torch.uint8), n, k)
    out = a.new_empty((m, n))
    for top in range(0, m, rows):
        # float64 keeps autocast and reduced-precision matmul settings away from the sum.
        activations = rounded(a[top : top + rows].detach()).double()
        for block in (slice(first, first + rows) for first in range(0, n, rows)):
            weights = dequantize(unshuffle_codes(codes[block]), scales[block]).double()
            out[top : top + rows, block] = activations @ weights.T + (0 if bias is None else bias[block].detach())
    return out


# ------------------------------------------------------------------------------------------------
# Formats, in kernels. These are plain arithmetic, so Triton and Gluon kernels share them.
# ------------------------------------------------------------------------------------------------


@triton.jit
def code_offset(row: tl.tensor, group: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The byte of B_shuffle at which a row's group starts."""
    return row // 16 * (8 * K) + row % 16 * 16 + group * 256


@triton.jit
def scale_offset(row: tl.tensor, group: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The byte of the shuffled scales that belongs to a row's group."""
    row_part = row // 32 * ((K + 255) // 256 * 256) + row % 16 * 4 + row // 16 % 2
    return row_part + (group // 8 * 256 + group % 4 * 64 + group // 4 % 2 * 2)


@triton.jit
def scale_byte(largest: tl.tensor) -> tl.tensor:
    """The scale of a group, from the bf16 bits of its largest magnitude."""
    return tl.maximum(((largest + 0x20) >> 7) - 2, 0)


# ------------------------------------------------------------------------------------------------
# The portable kernel
# ------------------------------------------------------------------------------------------------


@triton.jit
def encode(bits: tl.tensor) -> tl.tuple:
    """Codes [R, K/2] and scales [R, K/32] of the bf16 bit patterns `bits` [R, K]."""
    R: tl.constexpr = bits.shape[0]
    K: tl.constexpr = bits.shape[1]
    bits = tl.reshape(bits.to(tl.int32), (R, K // 32, 32))
    magnitudes = bits & 0x7FFF
    largest = tl.max(magnitudes, 2)
    scales = scale_byte(largest)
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


# A conversion fills one byte of $0, which the next instruction must not touch. LLVM sees no hazards
# in here. It writes the zero that $0 starts as, and so keeps that register clear of MFMAs in flight.
_CONVERT_WORD = tl.constexpr(
    "".join(
        f"v_cvt_scalef32_pk_fp4_bf16 $0, ${1 + byte}, $5 op_sel:[0,0,{byte % 2},{byte // 2}]\n"
        f"s_nop {byte // 3}\n"  # An MFMA may follow the last, and needs two wait states.
        for byte in range(4)
    )
)


@triton.jit
def _encode_on_gfx950(pairs: tl.tensor) -> tl.tuple:
    """As `encode`, for `pairs` [R, K/2], with the hardware's conversion."""
    groups = tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 16, 16))
    largest = tl.max(tl.maximum(groups & 0x7FFF, (groups >> 16) & 0x7FFF), 2)
    scales = scale_byte(largest)
    even, odd = tl.split(tl.reshape(groups, (groups.shape[0], groups.shape[1], 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    operands = [first, second, third, fourth, (scales << 23)[:, :, None], tl.zeros_like(first)]
    words = tl.inline_asm_elementwise(_CONVERT_WORD, "=&v,v,v,v,v,v,0", operands, tl.int32, True, 1)
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    return tl.reshape(codes, pairs.shape), tl.where(largest >= 0x7F80, 255, scales).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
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
    if not INTERPRETED:  # Triton 3.6 interprets a bf16 dot wrongly.
        values = values.to(tl.bfloat16)
    return tl.reshape(values, (R, GROUPS * 32))


@triton.jit
def narrow(total: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`total` in the output's type."""
    if INTERPRETED and dtype == tl.bfloat16:  # Triton 3.6 interprets this cast as truncation.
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
    bias: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SCALED_DOT: tl.constexpr,
    HARDWARE_CONVERSION: tl.constexpr,
    B_CACHE: tl.constexpr,
) -> None:
    """A program holds one tile of C over one share of K, and writes it to out[split].

    `a` points to pairs for the hardware's conversion, and else to single values.
    """
    GROUP: tl.constexpr = 16 if HARDWARE_CONVERSION else 32
    A_ROW: tl.constexpr = K // 32 * GROUP
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    WHOLE: tl.constexpr = K % (BLOCK_K * SPLITS) == 0
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    first_column = tl.program_id(1).to(tl.int64) * BLOCK_N
    a += first_row * A_ROW
    codes += code_offset(first_column, 0, K)
    scales += scale_offset(first_column, 0, K)
    row = tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)
    in_m = row < m - tl.program_id(0) * BLOCK_M
    in_n = (column < N - tl.program_id(1) * BLOCK_N) | (N % BLOCK_N == 0)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(STEPS):
        first_group = (tl.program_id(2) * STEPS + step) * (BLOCK_K // 32)
        k = first_group * GROUP + tl.arange(0, BLOCK_K // 32 * GROUP)[None, :]
        values = tl.load(a + (row * A_ROW + k), in_m & ((k < A_ROW) | WHOLE), 0)
        a_codes, a_scales = _encode_on_gfx950(values) if HARDWARE_CONVERSION else encode(values)
        group = first_group + tl.arange(0, BLOCK_K // 32)[None, :]
        present = in_n[:, None] & ((group < K // 32) | WHOLE)
        b_scales = tl.load(scales + scale_offset(column[:, None], group, K), present, 0)
        offsets = code_offset(column[:, None], group, K)[:, :, None] + tl.arange(0, 16)
        b_codes = tl.load(codes + offsets, present[:, :, None], 0, cache_modifier=B_CACHE)
        b_codes = tl.reshape(b_codes, (BLOCK_N, BLOCK_K // 2))
        if SCALED_DOT:
            total = tl.dot_scaled(a_codes, a_scales, "e2m1", b_codes.T, b_scales, "e2m1", total)
        else:
            total = tl.dot(decode(a_codes, a_scales), decode(b_codes, b_scales).T, total)

    if bias is not None:
        total += tl.load(bias + first_column + column, in_n & (tl.program_id(2) == 0), 0).to(tl.float32)[None, :]
    out += (tl.program_id(2).to(tl.int64) * m + first_row) * N + first_column
    CACHE: tl.constexpr = _WRITE_THROUGH if SCALED_DOT else ""
    tl.store(out + (row * N + column), narrow(total, out.dtype.element_ty), in_m & in_n[None, :], cache_modifier=CACHE)


@triton.jit
def reduce_kernel(
    partials: tl.tensor, out: tl.tensor, size: tl.int64, SPLITS: tl.constexpr, BLOCK: tl.constexpr, CACHE: tl.constexpr
) -> None:
    """A program adds BLOCK elements of the fp32 `partials` [SPLITS, size], always in one order."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(partials + index, index < size)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * size + index, index < size)
    tl.store(out + index, narrow(total, out.dtype.element_ty), index < size, cache_modifier=CACHE)


def _with_reduce(gemm: Gemm, m: int, n: int, splits: int, on_gfx950: bool) -> Multiply:
    """`gemm` writes C, or fp32 partials [splits, M, N], which are then added."""
    block, warps, cache = (256, 1, _WRITE_THROUGH.value) if on_gfx950 else (16384 if INTERPRETED else 512, 4, "")

    def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
        out = a.new_empty(m, n)
        partials = a.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else out
        gemm(a, codes, scales, partials, bias)
        if splits > 1:
            reduce_kernel[(cdiv(m * n, block),)](partials, out, m * n, splits, block, cache, num_warps=warps)
        return out

    return run


@dataclasses.dataclass(frozen=True)
class Portable:
    """Plain Triton, for any GPU and for the interpreter. The last three fields are for gfx950."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    splits: int  # programs that share K; more than one needs the reduce kernel
    scaled_dot: bool = False  # multiply the codes with `tl.dot_scaled`
    hardware_conversion: bool = False
    bypass_l1: bool = False  # for B's codes

    def build(self, m: int, n: int, k: int) -> Plan:
        require_config(
            self,
            block_m=(is_power_of_two(self.block_m), "a power of two"),
            block_n=(is_power_of_two(self.block_n), "a power of two"),
            block_k=(is_power_of_two(self.block_k, 32), "a power of two from 32"),
            warps=(is_power_of_two(self.warps), "a power of two"),
            splits=(self.splits >= 1, "at least 1"),
        )
        grid = (cdiv(m, self.block_m), cdiv(n, self.block_n), self.splits)
        tiles = (self.block_m, self.block_n, self.block_k, self.splits)
        constants = (n, k, *tiles, self.scaled_dot, self.hardware_conversion, ".cg" if self.bypass_l1 else "")
        a_type = torch.int32 if self.hardware_conversion else torch.int16
        options = {"num_warps": self.warps, "num_stages": 2}
        if self.scaled_dot:
            options["matrix_instr_nonkdim"] = 16

        # This goes through the JIT each time: on AMD it picks other code for tensors over 2 GiB.
        def gemm(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor, bias: Tensor | None) -> None:
            inputs = (a.view(a_type), codes.view(torch.uint8), scales.view(torch.uint8))
            _portable_kernel[grid](*inputs, out, m, bias, *constants, **options)

        run = _with_reduce(gemm, m, n, self.splits, self.scaled_dot)
        return Plan(f"{self}{' in the interpreter' if INTERPRETED else ''}", run)


# ------------------------------------------------------------------------------------------------
# The route through aiter
# ------------------------------------------------------------------------------------------------


@triton.jit(do_not_specialize=["m"])
def _quantize_kernel(a: tl.tensor, codes: tl.tensor, scales: tl.tensor, m: tl.tensor, K: tl.constexpr) -> None:
    """A program holds 32 rows by 256 values of A: one run of shuffled scales, padding included."""
    first_row = tl.program_id(0) * 32
    row = first_row + tl.arange(0, 32)[:, None]
    k = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    a_codes, a_scales = encode(tl.load(a + (row * K + k), row < m, 0))
    byte = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    tl.store(codes + (row * (K // 2) + byte), a_codes, row < m)
    group = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]
    tl.store(scales + scale_offset(row, group, K), a_scales)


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


_aiter_gpus: set[int | None] = set()


def _claim_aiter(device: torch.device) -> bool:
    """Whether aiter is safe here. It loads a kernel on one GPU only, and ends the process if asked on another.

    The program may call aiter too, so any other GPU that it has used rules aiter out.
    """
    in_use = {index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)}
    if (in_use | _aiter_gpus) - {device.index}:
        return False
    _aiter_gpus.add(device.index)
    return True


@dataclasses.dataclass(frozen=True)
class Aiter:
    """Our quantise kernel, then `aiter.gemm_a4w4`."""

    @staticmethod
    def serves(m: int, n: int, k: int) -> bool:
        """aiter is reported to mishandle an empty A, padded scale rows and offsets past 2^31."""
        rows = cdiv(m, 256) * 256
        fits = max(2 * rows * n, 2 * rows * k, n * k) < 2**31
        return m > 0 and k % 256 == 0 and fits and load_aiter() is not None

    def build(self, m: int, n: int, k: int) -> Plan:
        aiter = load_aiter()
        code_type, scale_type = aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0
        scale_shape = padded_scale_shape(m, k)

        def run(a: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
            a_codes = a.new_empty((m, k // 2), dtype=torch.uint8)
            a_scales = a.new_empty(scale_shape, dtype=torch.uint8)
            _quantize_kernel[(scale_shape[0] // 32, k // 256)](a.view(torch.int16), a_codes, a_scales, m, k)
            out = aiter.gemm_a4w4(
                a_codes.view(code_type),
                codes.view(code_type),
                a_scales.view(scale_type),
                scales.view(scale_type),
                dtype=aiter.dtypes.bf16,
                bpreshuffle=True,
            )
            return out if bias is None else (out + bias.float()).bfloat16()

        return Plan(str(self), run)


# ------------------------------------------------------------------------------------------------
# Helpers for Gluon
# ------------------------------------------------------------------------------------------------


@compile_time
def _axis_layout(layout: object, rank: int, axis: int) -> object:
    for other in reversed(range(rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon_jit
def axis_index(size: tl.constexpr, axis: tl.constexpr, rank: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """0 .. size - 1 along `axis`, ready to broadcast over the other axes of `layout`."""
    index = gl.arange(0, size, _axis_layout(layout, rank, axis))
    for other in gl.static_range(rank):
        if other != axis:
            index = gl.expand_dims(index, other)
    return index


@compile_time
def row_major_layout(shape: list[int], width: int, warps: int, lanes: int = 32, first_axis: int = 0) -> object:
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


@gluon_jit
def sum_slices(parts: tl.tensor, dtype: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Add the warps' `parts` [P, rows, columns] in a fixed order, through shared memory.

    Returns the [1, rows, columns] sum in address order, and its row and column indices.
    """
    ROWS: tl.constexpr = parts.shape[1]
    COLUMNS: tl.constexpr = parts.shape[2]
    if parts.shape[0] == 1:
        parts = parts.to(dtype)
    WIDE: tl.constexpr = parts.dtype == gl.float32
    WIDTH: tl.constexpr = min(max(ROWS * COLUMNS // (LANES * gl.num_warps()), 1), 4 if WIDE else 8)
    layout: tl.constexpr = row_major_layout(parts.shape, WIDTH, gl.num_warps(), LANES, 1)
    PHASES: tl.constexpr = min(4 if WIDE else 8, COLUMNS // 8)
    swizzle: tl.constexpr = gl.SwizzledSharedLayout(8, 2 if WIDE else 1, PHASES, [2, 1, 0])
    total = gl.allocate_shared_memory(parts.dtype, parts.shape, swizzle, parts).load(layout)
    if parts.shape[0] > 1:
        total = gl.expand_dims(gl.sum(total, 0), 0).to(dtype)
    return total, axis_index(ROWS, 1, 3, layout), axis_index(COLUMNS, 2, 3, layout)


# ------------------------------------------------------------------------------------------------
# gfx950: FP4 on the scaled MFMA
# ------------------------------------------------------------------------------------------------


@tl.core.extern
def _thread_in_workgroup(_semantic: object = None) -> tl.tensor:
    intrinsic = {(): ("llvm.amdgcn.workitem.id.x", tl.int32)}
    return tl.core.extern_elementwise("", "", [], intrinsic, is_pure=True, _semantic=_semantic)


@tl.core.extern
def _from_lane(address: tl.tensor, words: tl.tensor, _semantic: object = None) -> tl.tensor:
    """The `words` of lane `address` / 4. This uses the LDS's crossbar, but none of its memory."""
    intrinsic = {(tl.int32, tl.int32): ("llvm.amdgcn.ds.bpermute", tl.int32)}
    return tl.core.extern_elementwise("", "", [address, words], intrinsic, is_pure=True, _semantic=_semantic)


# As _CONVERT_WORD, but four words take turns in place of the waits.
# $0..$3 take the codes, $4..$19 hold a group's pairs and $20 its scale.
_CONVERT_GROUP = tl.constexpr(
    "\n".join(
        f"v_cvt_scalef32_pk_fp4_bf16 ${word}, ${4 + 4 * word + byte}, $20 op_sel:[0,0,{byte % 2},{byte // 2}]"
        for byte in range(4)
        for word in range(4)
    )
    + "\ns_nop 0"
)
_CONVERT_OPERANDS = tl.constexpr("=&v," * 4 + "v," * 17 + "0,1,2,3")


@gluon_jit
def _unstack(x: tl.tensor) -> tl.tuple:
    """The slices of [R, G, 2^i] along the last axis, which lies in one lane."""
    if x.shape[2] == 2:
        slices = gl.split(x)
    else:
        low, high = gl.split(x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2))
        slices = _unstack(low) + _unstack(high)
    return slices


@gluon_jit
def _larger_halves(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("v_pk_max_u16 $0, $1, $2", "=v,0,v", [x, y], gl.int32, True, 1)


@gluon_jit
def _convert_groups(pairs: tl.tensor) -> tl.tuple:
    """Codes [R, 64] and scales [R, 4], where the MFMA wants them, of a chunk's `pairs` as `_load_chunk` has them."""
    # All that follows depends on this mask, so the clobber keeps it behind every earlier load.
    mask = gl.inline_asm_elementwise("s_mov_b32 $0, 0x7fff7fff", "=s,~{memory}", [], gl.int32, False, 1)
    columns = _unstack(pairs)
    layout: tl.constexpr = columns[0].type.layout
    largest = gl.reduce(pairs & mask, 2, _larger_halves)
    largest = gl.convert_layout(gl.maximum(largest >> 16, largest & 0xFFFF), layout, assert_trivial=True)
    scales = scale_byte(largest)
    operands = columns + (scales << 23,) + (gl.zeros_like(scales),) * 4
    w = gl.inline_asm_elementwise(_CONVERT_GROUP, _CONVERT_OPERANDS, operands, (gl.int32,) * 4, True, 1)

    loader = 4 * (axis_index(pairs.shape[0], 0, 2, layout) % 16 * 4 + axis_index(4, 1, 2, layout))
    words = gl.join(gl.join(w[0], w[2]), gl.join(w[1], w[3]))
    words = _from_lane(gl.join(gl.join(loader, loader), gl.join(loader, loader)), words)
    codes = gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)).to(gl.uint8)
    scales = _from_lane(loader, gl.where(largest >= 0x7F80, 255, scales))
    return codes.reshape(pairs.shape[0], 64), scales.to(gl.uint8)


class _Tile(NamedTuple):
    """Where a workgroup's inputs start."""

    a: tl.tensor
    codes: tl.tensor
    scales: tl.tensor  # as words, from the even strip at or before the tile's first
    odd_start: tl.tensor  # 1 if the tile's first strip is an odd one
    rows_left: tl.tensor


@gluon_jit
def _load_chunk(
    tile: _Tile,
    chunk: tl.tensor,
    total: tl.tensor,
    K: tl.constexpr,
    STRIPS: tl.constexpr,
    WHOLE: tl.constexpr,
    B_CACHE: tl.constexpr,
) -> tl.tuple:
    """A wave's chunk of A, B and the scales. The strips that pad `total` repeat the last one, and cost no load."""
    WAVES: tl.constexpr = gl.num_warps()
    ROWS: tl.constexpr = total.shape[0]
    groups_left = 4 if WHOLE else K // 32 - 4 * chunk

    a_layout: tl.constexpr = gl.BlockedLayout([1, 1, 16], [16, 4, 1], [1, WAVES, 1], [2, 0, 1])
    row = axis_index(total.shape[1], 0, 3, a_layout)
    lane = axis_index(4, 1, 3, a_layout) * 16 + row % 16
    row, group = gl.minimum(row // 16 * 16 + lane // 4, tile.rows_left - 1), lane % 4
    offsets = row * (K // 2) + group * 16 + chunk * 64 + axis_index(16, 2, 3, a_layout)
    pairs = cdna4.buffer_load(tile.a, offsets, None if WHOLE else group < groups_left)

    b_layout: tl.constexpr = gl.DotOperandLayout(0, total.type.layout, 16)
    row, byte = axis_index(ROWS, 0, 2, b_layout), axis_index(64, 1, 2, b_layout)
    strip = gl.minimum(row // (16 * WAVES), STRIPS - 1)
    offsets = strip * (8 * K) + code_offset(row % 16, byte // 16, K) + byte % 16 + chunk * 1024
    b_codes = cdna4.buffer_load(tile.codes, offsets, None if WHOLE else byte // 16 < groups_left, cache=B_CACHE)

    # A word of scales serves two strips and two chunks, and a wave's 64 words lie side by side.
    scale_layout: tl.constexpr = cdna4.get_mfma_scale_layout(b_layout, [ROWS, 4])
    row, group = axis_index(ROWS, 0, 2, scale_layout), axis_index(4, 1, 2, scale_layout)
    strip = gl.minimum(row // (16 * WAVES), STRIPS - 1) + tile.odd_start
    offsets = (strip >> 1) * ((K + 255) // 256 * 64) + (chunk >> 1) * 64 + (group * 16 + row % 16)
    words = cdna4.buffer_load(tile.scales, offsets, None if WHOLE else group < groups_left)
    return pairs, b_codes, (words >> (chunk & 1) * 16 + (strip & 1) * 8).to(gl.uint8)


@gluon_jit
def _multiply_chunk(total: tl.tensor, pairs: tl.tensor, b_codes: tl.tensor, b_scales: tl.tensor) -> tl.tensor:
    layout: tl.constexpr = gl.DotOperandLayout(1, total.type.layout, 16)
    a_codes, a_scales = _convert_groups(pairs)
    a_codes = gl.convert_layout(a_codes.permute(1, 0), layout, assert_trivial=True)
    scale_layout: tl.constexpr = cdna4.get_mfma_scale_layout(layout, a_scales.shape)
    a_scales = gl.convert_layout(a_scales, scale_layout, assert_trivial=True)
    return cdna4.mfma_scaled(b_codes, b_scales, "e2m1", a_codes, a_scales, "e2m1", total)


@gluon_jit(do_not_specialize=["m"])
def _gfx950_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    bias: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STRIPS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    B_CACHE: tl.constexpr,
) -> None:
    """A workgroup holds a tile of C over one share of K; its waves take turns, DEPTH chunks each.

    The MFMA wants group g of row r in lane 16 g + r, which is how B_shuffle lies in memory.
    For A, that would send neighbouring lanes to one bank of the L1. So lane 4 r + g loads and
    quantises the group, and only its codes and scale change lanes.
    Gluon's scaled MFMA has no batch axis: the waves pose as rows [strip, wave, 16] of one
    product, and each loads its own chunk into the operand that Gluon takes for a copy.
    """
    WAVES: tl.constexpr = gl.num_warps()
    PADDED: tl.constexpr = triton.next_power_of_2(STRIPS)
    SPAN: tl.constexpr = 128 * WAVES * DEPTH * SPLITS
    COLUMN_TILES: tl.constexpr = N // (16 * STRIPS)
    # Workgroups go to the eight XCDs in turn, so those that read the same piece of B lie eight apart.
    piece = gl.program_id(1) * 8 + (gl.program_id(0) & 7)
    if COLUMN_TILES * SPLITS % 8 != 0 and piece >= COLUMN_TILES * SPLITS:
        return
    split = (piece.to(gl.uint32) // COLUMN_TILES).to(gl.int32) if SPLITS > 1 else 0
    first_row = (gl.program_id(0) >> 3) * BLOCK_M
    first_column = (piece - split * COLUMN_TILES) * (16 * STRIPS)
    tile = _Tile(
        a + first_row.to(gl.int64) * (K // 2),
        codes + first_column.to(gl.int64) * (K // 2),
        scales + (first_column >> 5).to(gl.int64) * ((K + 255) // 256 * 64),
        first_column >> 4 & 1,
        m - first_row,
    )
    wave = _thread_in_workgroup() >> 6

    mfma: tl.constexpr = gl.amd.AMDMFMALayout(4, [16, 16, 128], False, [WAVES, 1])
    total = gl.zeros([PADDED * WAVES * 16, BLOCK_M], gl.float32, mfma)
    if bias is not None:  # The first wave of the first split starts from it.
        row = axis_index(total.shape[0], 0, 2, mfma)
        column = gl.minimum(row // (16 * WAVES), STRIPS - 1) * 16 + row % 16
        total += cdna4.buffer_load(bias + first_column, column, (row // 16 % WAVES == 0) & (split == 0)).to(gl.float32)
    for turn in range((K + SPAN - 1) // SPAN):
        first_chunk = ((turn * SPLITS + split) * WAVES + wave) * DEPTH
        loaded = ()  # type: tuple
        for step in gl.static_range(DEPTH):
            loaded += (_load_chunk(tile, first_chunk + step, total, K, STRIPS, K % SPAN == 0, B_CACHE),)
        for step in gl.static_range(DEPTH):
            total = _multiply_chunk(total, *loaded[step])

    parts = total.reshape(PADDED, WAVES, 16, BLOCK_M).permute(1, 3, 0, 2)
    result, row, column = sum_slices(parts.reshape(WAVES, BLOCK_M, 16 * PADDED), out.dtype.element_ty, 64)
    out += (split * m.to(gl.int64) + first_row) * N + first_column
    present = (row < tile.rows_left) & (column < 16 * STRIPS)
    cdna4.buffer_store(result, out, row * N + column, present, cache=_WRITE_THROUGH)


@dataclasses.dataclass(frozen=True)
class Gfx950:
    """The native kernel, with the hardware's FP4 conversion."""

    block_m: int
    strips: int  # strips of B in a tile
    waves: int  # waves that share K
    depth: int  # chunks that a wave loads before it uses the first
    splits: int = 1  # workgroups that share K; more than one needs the reduce kernel
    bypass_l1: bool = False  # for B's codes

    def workgroups(self, m: int, n: int) -> int:
        return cdiv(m, self.block_m) * n // (16 * self.strips) * self.splits

    def build(self, m: int, n: int, k: int, bias_type: torch.dtype | None = None) -> Plan:
        require_config(
            self,
            block_m=(is_power_of_two(self.block_m, 16), "a power of two from 16"),
            strips=(self.strips >= 1 and n // 16 % self.strips == 0, f"a divisor of N / 16 = {n // 16}"),
            waves=(self.waves in (1, 2, 4, 8, 16), "a power of two up to 16"),
            depth=(self.depth >= 1, "at least 1"),
            splits=(self.splits >= 1, "at least 1"),
        )
        if not (gl and cdna4):
            raise RuntimeError("this Triton has no Gluon for CDNA 4")
        constants = (n, k, self.block_m, self.strips, self.depth, self.splits, ".cg" if self.bypass_l1 else "")
        start = compile_launcher(
            _gfx950_kernel,
            (8 * cdiv(m, self.block_m), cdiv(self.workgroups(1, n), 8), 1),
            (torch.int32, torch.uint8, torch.int32, torch.float32 if self.splits > 1 else torch.bfloat16, m, bias_type),
            constants,
            num_warps=self.waves,
        )

        def gemm(a: Tensor, codes: Tensor, scales: Tensor, out: Tensor, bias: Tensor | None) -> None:
            address = None if bias is None else bias.data_ptr()
            start(a.data_ptr(), codes.data_ptr(), scales.data_ptr(), out.data_ptr(), m, address, *constants)

        return Plan(str(self), _with_reduce(gemm, m, n, self.splits, on_gfx950=True))


# ------------------------------------------------------------------------------------------------
# The choice of tiles. `mxfp4mm tune` prints rows for the tables.
# ------------------------------------------------------------------------------------------------

_Gfx950Config = Gfx950 | Portable | Aiter

# Each shape's first candidate.
GFX950_TABLE: dict[Shape, _Gfx950Config] = {
    (4, 2880, 512): Gfx950(block_m=16, strips=1, waves=4, depth=1),
    (16, 2112, 7168): Gfx950(block_m=16, strips=4, waves=4, depth=2, splits=7, bypass_l1=True),
    (32, 4096, 512): Gfx950(block_m=16, strips=2, waves=4, depth=1, bypass_l1=True),
    (32, 2880, 512): Gfx950(block_m=16, strips=2, waves=4, depth=1),
    (64, 7168, 2048): Gfx950(block_m=16, strips=7, waves=4, depth=4, bypass_l1=True),
    (256, 3072, 1536): Gfx950(block_m=32, strips=6, waves=4, depth=3),
    (8, 2112, 7168): Gfx950(block_m=16, strips=4, waves=4, depth=2, splits=7, bypass_l1=True),
    (16, 3072, 1536): Gfx950(block_m=16, strips=1, waves=4, depth=3, bypass_l1=True),
    (64, 3072, 1536): Gfx950(block_m=16, strips=3, waves=4, depth=3),
    (256, 2880, 512): Gfx950(block_m=32, strips=6, waves=4, depth=1),
}

# Plain Triton with the hardware's conversion, in the tiles that a published entry measured on the card.
_plain = functools.partial(Portable, warps=4, splits=1, scaled_dot=True, hardware_conversion=True)
_LONG_K_RIVALS = (
    Gfx950(block_m=16, strips=1, waves=8, depth=7, bypass_l1=True),
    Gfx950(block_m=16, strips=12, waves=4, depth=1, splits=14, bypass_l1=True),
    _plain(16, 128, 512, splits=14, bypass_l1=True),
)
# What `custom_kernel` races against the first candidate.
_GFX950_RIVALS: dict[Shape, tuple[_Gfx950Config, ...]] = {
    (4, 2880, 512): (Gfx950(block_m=16, strips=1, waves=1, depth=4), _plain(4, 128, 256)),
    (16, 2112, 7168): _LONG_K_RIVALS,
    (32, 4096, 512): (Gfx950(block_m=16, strips=2, waves=1, depth=4), _plain(16, 32, 256, bypass_l1=True)),
    (32, 2880, 512): (Gfx950(block_m=16, strips=2, waves=1, depth=4), _plain(8, 128, 256)),
    (64, 7168, 2048): (
        Gfx950(block_m=16, strips=8, waves=8, depth=2),
        Gfx950(block_m=32, strips=4, waves=4, depth=4, bypass_l1=True),
        _plain(16, 128, 256, bypass_l1=True),
    ),
    (256, 3072, 1536): (
        Gfx950(block_m=16, strips=12, waves=4, depth=3),
        Gfx950(block_m=32, strips=8, waves=2, depth=2),
        _plain(16, 256, 512, warps=8),
    ),
    (8, 2112, 7168): _LONG_K_RIVALS,
    (16, 3072, 1536): (_plain(16, 32, 256, bypass_l1=True),),
    (64, 3072, 1536): (_plain(16, 64, 512),),
    (256, 2880, 512): (_plain(16, 256, 512, warps=8),),
}

# For any other GPU. We have measured none.
PORTABLE_TABLE: dict[Shape, Portable] = {}

_GFX950_COMPUTE_UNITS = 256


def choose_gfx950(m: int, n: int, k: int) -> _Gfx950Config:
    """The table's row. aiter takes the shapes that it gives to none of our kernels, if it can."""
    if isinstance(config := GFX950_TABLE.get((m, n, k)), Gfx950 | Portable):
        return config
    return Aiter() if Aiter.serves(m, n, k) else native_gfx950(m, n, k)


def gfx950_candidates(m: int, n: int, k: int) -> list[_Gfx950Config]:
    """What `custom_kernel` chooses from, the favourite first."""
    return list(dict.fromkeys([choose_gfx950(m, n, k), *_GFX950_RIVALS.get((m, n, k), ())]))


def native_gfx950(m: int, n: int, k: int) -> Gfx950:
    """The table's entry, else the widest tile that leaves no compute unit idle, else a split of a long K."""
    if isinstance(config := GFX950_TABLE.get((m, n, k)), Gfx950):
        return config
    block_m = 16 if m <= 64 else 32
    tiles = power_of_two(cdiv(m, block_m), 1, 256) * n // 16
    if tiles < _GFX950_COMPUTE_UNITS and k >= 4096:
        return Gfx950(block_m, strips=4, waves=4, depth=1, splits=min(k // 512, 14))
    strips = next((strips for strips in (4, 2) if tiles >= strips * _GFX950_COMPUTE_UNITS), 1)
    waves = power_of_two(k // 128, 1, 8 if strips == 1 else 4)
    return Gfx950(block_m, strips, waves, depth=min(cdiv(k, 128 * waves), 2))


def choose_portable(m: int, n: int, k: int, scaled_dot: bool = False) -> Portable:
    """K is split where it is long and the tiles are few."""
    if (m, n, k) in PORTABLE_TABLE and not scaled_dot:
        return PORTABLE_TABLE[m, n, k]
    if INTERPRETED:  # Its time goes by the number of tiles.
        block_m, block_n, block_k = power_of_two(m, 16, 128), 256, 512
    else:
        block_m, block_n, block_k = power_of_two(m, 16, 32), 64, 256 if scaled_dot else 128
    few_tiles = power_of_two(cdiv(m, block_m), 1, 256) * cdiv(n, block_n) < 256
    splits = min(max(k // 1024, 1), 8) if few_tiles else 1
    return Portable(block_m, block_n, block_k, 4, splits, scaled_dot)


# ------------------------------------------------------------------------------------------------
# gfx950 at first contact: a kernel has to agree with the portable one, and then the card chooses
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


def _built(config: _Gfx950Config, shape: Shape, bias_type: torch.dtype | None) -> Plan:
    return config.build(*shape, bias_type) if isinstance(config, Gfx950) else config.build(*shape)


def _gfx950_fault(device: torch.device, config: _Gfx950Config, shape: Shape, bias_type: torch.dtype | None) -> str:
    """Why `config` must not be used, or "". The judge quantises in software."""
    m, n, k = shape
    inputs = *_probe(device, *shape), bias_type and torch.linspace(-1, 1, n, dtype=bias_type, device=device)
    expected = choose_portable(m, n, k, scaled_dot=True).build(m, n, k).run(*inputs)
    try:
        output = _built(config, shape, bias_type).run(*inputs)
    except Exception as error:  # The compiler's stages, and aiter, raise many types.
        fault = f"does not run: {error}"
    else:
        wrong = int((~torch.isclose(output.float(), expected.float(), 1e-2, 1e-2)).sum())
        fault = f"differs from the portable kernel in {wrong} of {m * n} elements" if wrong else ""
    if fault:
        fault = f"{config} for N={n}, K={k} {fault}"
        warnings.warn(f"mxfp4mm: using another kernel, because {fault}", stacklevel=2)
    return fault


_verdicts: dict[tuple, str] = {}


def _verdict(device: torch.device, config: _Gfx950Config, shape: Shape, bias_type: torch.dtype | None) -> str | None:
    """`_gfx950_fault`, found once. None if that has to wait for the end of a graph capture."""
    # M is a run-time argument of our kernels, but aiter picks its kernel by it.
    rows = power_of_two(shape[0], 16, 256) if isinstance(config, Aiter) else max(config.block_m, 16) + 1
    check = (device, config, (rows, *shape[1:]), bias_type)
    if check not in _verdicts and not _is_capturing(device):
        _verdicts[check] = _gfx950_fault(*check)
    return _verdicts.get(check)


_RACE_RUNS = 31
_RACE_MARGIN = 0.97
_FLUSH_BYTES = 1 << 30


def _may_race(device: torch.device) -> bool:
    return os.environ.get("MXFP4MM_RACE") != "0" and torch.cuda.mem_get_info(device)[0] >= 2 * _FLUSH_BYTES


def _cold_times(plans: Sequence[Plan], inputs: tuple[Tensor, Tensor, Tensor]) -> list[float]:
    """The median time of each plan. They take turns, each behind fills that empty the caches and hide the host."""
    flush = inputs[0].new_empty(_FLUSH_BYTES // 4, dtype=torch.int32)
    spans: list[list[tuple[Any, Any]]] = [[] for _ in plans]
    for _ in range(_RACE_RUNS):
        for plan, own_spans in zip(plans, spans, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_().zero_()
            start.record()
            plan.run(*inputs)
            end.record()
            own_spans.append((start, end))
    end.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own_spans) for own_spans in spans]


def _race(plans: Sequence[Plan], inputs: tuple[Tensor, Tensor, Tensor]) -> Plan:
    """The first plan, unless another is clearly faster."""
    times = _cold_times(plans, inputs)
    winner = plans[times.index(min(times)) if min(times) <= _RACE_MARGIN * times[0] else 0]
    return winner._replace(path=f"{winner.path}, chosen in a race of {len(plans)}")


def gfx950_plan(
    device: torch.device, shape: Shape, race: bool, bias_type: torch.dtype | None = None
) -> tuple[Plan, bool]:
    """A checked plan, and whether it is the one to keep."""
    configs, remark = gfx950_candidates(*shape), ""
    contested = race and len(configs) > 1
    postponed = contested and _is_capturing(device)
    if postponed or not (contested and _may_race(device)):
        del configs[1:]
    if configs[0] == Aiter() and not _claim_aiter(device):
        configs[0], remark = native_gfx950(*shape), ", because aiter cannot serve a process with several GPUs"
    verdicts = {config: _verdict(device, config, shape, bias_type) for config in configs}
    if list(verdicts) == [Aiter()] and verdicts[Aiter()] != "":
        verdicts[native_gfx950(*shape)] = _verdict(device, native_gfx950(*shape), shape, bias_type)

    plans = [_built(config, shape, bias_type) for config, verdict in verdicts.items() if verdict == ""]
    plans = plans or [choose_portable(*shape, scaled_dot=True).build(*shape)]
    plan = _race(plans, _probe(device, *shape)) if len(plans) > 1 else plans[0]
    unchecked = None in verdicts.values()
    faults = "; ".join(filter(None, verdicts.values())) or ("nothing is checked during a capture" if unchecked else "")
    return Plan(plan.path + remark, plan.run, faults), not (postponed or unchecked)


# ------------------------------------------------------------------------------------------------
# Hopper: the tuned kernels are in the mxfp4mm package, and this is the only way to it
# ------------------------------------------------------------------------------------------------


def _hopper_kernels() -> Any:
    from mxfp4mm.kernels import hopper

    return hopper


@functools.cache
def hopper_fault() -> str:
    """Why the tuned kernels cannot be used, or ""."""
    try:
        fault = "" if _hopper_kernels().HAS_GLUON else "this Triton has no Gluon for Hopper; PyPI's build has it"
    except ImportError as error:
        fault = f"the tuned kernels are in the mxfp4mm package ({error}); run `pip install .` in a clone of it"
    if fault:
        warnings.warn(f"mxfp4mm: using the slower portable kernel, because {fault}", stacklevel=2)
    return fault


def _hopper_plan(m: int, n: int, k: int) -> Plan:
    if fault := hopper_fault():
        return choose_portable(m, n, k).build(m, n, k)._replace(fallback=fault)
    return _hopper_kernels().submission_plan(m, n, k)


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
_planning = threading.Lock()


def require_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raise a TypeError that names the argument, unless it is a tensor of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def validate(a: Tensor, codes: Tensor, scales: Tensor, names: Names, a_type: torch.dtype = torch.bfloat16) -> Shape:
    """M, N and K, or an error that names what is wrong."""
    a_name, codes_name, scales_name = names
    for name, tensor, dtypes in zip(names, (a, codes, scales), ((a_type,), CODE_TYPES, SCALE_TYPES), strict=True):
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


def _build_plan(device: torch.device, m: int, n: int, k: int, race: bool) -> tuple[Plan, bool]:
    """A plan, and whether it is the one to keep."""
    if m == 0:
        return Plan("empty", lambda a, codes, scales: a.new_empty((0, n))), True
    architecture = architecture_of(device)
    if architecture == "cpu" and not INTERPRETED:
        return Plan("torch", multiply_in_torch), True
    if architecture == "cuda:90" and not INTERPRETED:
        return _hopper_plan(m, n, k), True
    if architecture == "hip:gfx950" and not INTERPRETED:
        return gfx950_plan(device, (m, n, k), race)
    return choose_portable(m, n, k).build(m, n, k), True


def plan_for(a: Tensor, codes: Tensor, scales: Tensor, names: Names = _TASK_NAMES, race: bool = False) -> Plan:
    """The plan for these arguments. It depends on their shapes, types and device, and with `race` on timings."""
    try:
        index = a.get_device()
        key: tuple = (
            a.shape, codes.shape, scales.shape, a.dtype, codes.dtype, scales.dtype,
            index, codes.get_device(), scales.get_device(), race,
        )  # fmt: skip
        if index < 0:  # Indices are quicker to compare than devices, but do not tell the CPU from "meta".
            key += (a.device, codes.device, scales.device)
        return _plans[key]
    except (KeyError, AttributeError):
        pass
    shape = validate(a, codes, scales, names)
    with _planning, torch.accelerator.device_index(a.device.index):
        plan, keep = _build_plan(a.device, *shape, race)
        if len(_plans) >= _MOST_PLANS:
            del _plans[next(iter(_plans))]
        if keep:
            _plans[key] = plan
    return plan


def aligned(tensor: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time from contiguous memory."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return plain.clone(memory_format=torch.contiguous_format)


def multiply(a: Tensor, codes: Tensor, scales: Tensor, names: Names = _TASK_NAMES, race: bool = False) -> Tensor:
    """A new bf16 C [M, N], from A, B_shuffle and B_scale_sh. Without `race`, its bits repeat in every process."""
    run = plan_for(a, codes, scales, names, race).run
    if (
        a.is_cuda
        and a.get_device() == torch.cuda.current_device()
        and a.is_contiguous() and codes.is_contiguous() and scales.is_contiguous()
        and (a.data_ptr() | codes.data_ptr() | scales.data_ptr()) % 16 == 0
    ):  # fmt: skip
        return run(a, codes, scales)  # The usual call spares the host the steps below.
    with torch.accelerator.device_index(a.device.index):
        return run(aligned(a), aligned(codes), aligned(scales))


def custom_kernel(data: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """The leaderboard's entry point: `data` is (A, B, B_q, B_shuffle, B_scale_sh)."""
    a, _, _, codes, scales = data
    return multiply(a, codes, scales, race=True)
