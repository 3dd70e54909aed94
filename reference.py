"""The expected values, in plain torch. Shares no code with the submission."""

import torch
from torch import Tensor

GROUP = 32
TOLERANCE = 1e-2
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NAN_SCALE = 0xFF

Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _powers_of_two(scale_bytes: Tensor) -> Tensor:
    """2^(byte - 127) in fp32, built from bits because `exp2` is not exact on every device."""
    bits = (scale_bytes.int() << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).masked_fill(scale_bytes == NAN_SCALE, torch.nan)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Row-major uint8 codes [R, K/2] and scales [R, K/32] of `x` [R, K].

    A group that holds NaN or Inf gets the NaN scale.
    """
    rows, k = x.shape
    groups = x.float().reshape(rows, k // GROUP, GROUP)
    largest = groups.abs().amax(dim=2)
    exponents = ((largest.view(torch.int32) + 0x200000) >> 23) & 0xFF
    scales = (exponents - 2).clamp(min=0)
    scaled = groups.abs() * _powers_of_two(254 - scales)[:, :, None]
    codes = groups.signbit().to(torch.uint8) * 8
    for code in range(1, len(MAGNITUDES)):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += scaled > midpoint if code % 2 else scaled >= midpoint
    pairs = codes.reshape(rows, k // 2, 2)
    scales = scales.masked_fill(~largest.isfinite(), NAN_SCALE)
    return pairs[:, :, 0] | (pairs[:, :, 1] << 4), scales.to(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values [R, K] of row-major codes and scales."""
    rows, groups = scales.shape
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=codes.device)
    signed = torch.cat([magnitudes, -magnitudes])
    values_of_byte = torch.cartesian_prod(signed, signed).flip(1)
    values = values_of_byte[codes.int()].reshape(rows, groups, GROUP)
    return (values * _powers_of_two(scales)[:, :, None]).reshape(rows, groups * GROUP)


def shuffle_codes(codes: Tensor) -> Tensor:
    """Row-major codes [N, K/2] in the order [N/16][K/32][16 rows][16 bytes]."""
    n, width = codes.shape
    return codes.reshape(n // 16, 16, width // 16, 16).transpose(1, 2).reshape(n, width)


def _scale_offsets(rows: int, groups: int, device: torch.device) -> Tensor:
    n = torch.arange(rows, device=device)[:, None]
    g = torch.arange(groups, device=device)
    padded_groups = -(-groups // 8) * 8
    row_part = n // 32 * 32 * padded_groups + n % 16 * 4 + n // 16 % 2
    return row_part + (g // 8 * 256 + g % 4 * 64 + g // 4 % 2 * 2)


def shuffle_scales(scales: Tensor) -> Tensor:
    """Row-major scales in the shuffled order. The padding is NaN, to expose any use of it."""
    rows, groups = scales.shape
    shuffled = scales.new_full((-(-rows // 256) * 256, -(-groups // 8) * 8), NAN_SCALE)
    shuffled.view(-1)[_scale_offsets(rows, groups, scales.device)] = scales
    return shuffled


def pack_input(a: Tensor, b: Tensor, codes: Tensor, scales: Tensor) -> Inputs:
    """The task's five tensors, from A, B and B's row-major codes and scales."""
    code_type = getattr(torch, "float4_e2m1fn_x2", torch.uint8)
    scale_type = getattr(torch, "float8_e8m0fnu", torch.uint8)
    return (
        a,
        b,
        codes.view(code_type),
        shuffle_codes(codes).view(code_type),
        shuffle_scales(scales).view(scale_type),
    )


def generate_input(m: int, n: int, k: int, seed: int, device: str | None = None) -> Inputs:
    """Gaussian A [m, k] and B [n, k], on the GPU if there is one."""
    if n % 64 or k % 64:
        raise ValueError(f"n and k must be multiples of 64, got n={n}, k={k}")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator(device).manual_seed(seed)
    a = torch.randn((m, k), dtype=torch.bfloat16, device=device, generator=generator)
    b = torch.randn((n, k), dtype=torch.bfloat16, device=device, generator=generator)
    return pack_input(a, b, *quantize(b))


def ref_kernel(data: Inputs) -> Tensor:
    """dequant(quant(A)) times dequant(B_q) transposed.

    The sum is in float64, which neither TF32 settings nor the order of summation disturb.
    """
    a, _, b_q, _, b_scale_sh = data
    offsets = _scale_offsets(b_q.shape[0], a.shape[1] // GROUP, a.device)
    weights = dequantize(b_q.view(torch.uint8), b_scale_sh.view(torch.uint8).flatten()[offsets])
    return (dequantize(*quantize(a)).double() @ weights.double().T).to(torch.bfloat16)


def compare(output: Tensor, expected: Tensor) -> tuple[bool, str]:
    """Whether `output` is within the task's tolerance, and if not, where it is worst."""
    if not isinstance(output, Tensor):
        return False, f"expected a tensor, got {type(output).__name__}"
    for field in ("shape", "dtype", "device"):
        if getattr(output, field) != getattr(expected, field):
            return False, f"expected {field} {getattr(expected, field)}, got {getattr(output, field)}"
    got, want = output.float(), expected.float()
    wrong = ~torch.isclose(got, want, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    if not wrong.any():
        return True, ""
    excess = ((got - want).abs() / (1 + want.abs())).nan_to_num(torch.inf).masked_fill(~wrong, 0)
    row, column = divmod(int(excess.argmax()), want.shape[1])
    return False, (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; the worst is "
        f"C[{row}, {column}] = {got[row, column]:g}, expected {want[row, column]:g}"
    )


def check_implementation(data: Inputs, output: Tensor) -> tuple[bool, str]:
    """The task's verdict on `output`."""
    return compare(output, ref_kernel(data))
