"""The library's product in every mode and on every path, against float64."""

import pytest
import torch

import mxfp4mm
from mxfp4mm import ops, reference
from mxfp4mm.bench import expected

from ..support.inputs import LAYOUTS, varied
from ..support.modes import DENSE, MODES, simulated

pytestmark = [pytest.mark.parametrize("run", DENSE), pytest.mark.parametrize("mode", MODES)]

# Most tests share one layer's shape, so that few kernels are compiled.
N, K = 64, 320


def _inputs(m, mode, n=N, k=K, seed=0):
    """A, row-major codes and scales, and a bias."""
    a, b = varied(m, n, k, seed)[:2]
    generator = torch.Generator().manual_seed(seed)
    a = a.to(mode[1]) * (1 + torch.rand(a.shape, generator=generator) / 64).to(mode[1])  # all of fp16's bits
    return a, *reference.quantize(b), torch.randn(n, generator=generator).to(mode[1])


def _product(run, mode, a, codes, scales, bias, lay_out=lambda tensor: tensor):
    """The padding of the shuffled scales is NaN."""
    padded = (torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 64)) for x in (codes, scales))
    weight = (
        shuffle(x) for shuffle, x in zip((reference.shuffle_codes, reference.shuffle_scales), padded, strict=True)
    )
    return run(ops.linear, *map(lay_out, (a, *weight)), None if bias is None else lay_out(bias), mode[0], len(codes))


def _check(run, mode, *inputs, **options):
    output = _product(run, mode, *inputs, **options)
    # On gfx950, 4 bits keep the submission's kernels, whose result is bf16.
    precision = torch.bfloat16 if run is simulated or torch.version.hip else mode[1]
    fault = expected.fault(output, *inputs, mode[0], precision if mode[0] == 4 else mode[1])
    assert not fault, fault
    return output


@pytest.mark.parametrize("m", [0, 1, 7, 67])
def test_any_m(run, mode, m):
    _check(run, mode, *_inputs(m, mode, seed=m))


def test_a_long_k_and_ragged_columns_without_a_bias(run, mode):
    a, codes, scales, _ = _inputs(3, mode, 128, 4160)
    assert _check(run, mode, a, codes[:75], scales[:75], None).is_contiguous()


def test_the_bias_is_added_once_and_before_narrowing(run, mode):
    """The sum alone is beyond fp16, and bf16 would lose the 33. K is long enough to be split."""
    a, weight = torch.zeros((1, 4160), dtype=mode[1]), torch.ones(N, 4160)
    a[0, ::130] = 2048
    bias = torch.full((N,), -65503.0)
    assert (_product(run, mode, a, *reference.quantize(weight), bias) == 33).all()


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_any_memory_layout(run, mode, lay_out):
    _check(run, mode, *_inputs(5, mode), lay_out=lambda x: lay_out(x.view(-1, x.shape[-1])).view(x.shape))


def test_every_tie_rounds_to_even(run, mode):
    """Whole numbers hold the ties of either format. The identity shows what each became."""
    a = (torch.arange(7 * K) % 897 - 448).view(7, K).to(mode[1])
    a[3:] /= 2.0 ** torch.tensor([[4], [6], [10], [14]])
    a[3:, ::32] = torch.tensor([[6], [6], [448], [448]]).to(mode[1])
    for first in range(0, K, 4 * N):
        output = _product(run, mode, a, *reference.quantize(torch.eye(K)[first : first + N]), a.new_zeros(N))
        assert torch.equal(output.double(), expected.rounded(a, mode[0])[:, first : first + N])


@pytest.mark.parametrize("first", [0, 64, 128, 189])
def test_every_scale_byte(run, mode, first):
    """Row i of B has scale byte first + i. A picks single weights, and brings them into its type's range."""
    codes = torch.randint(0, 256, (N, K // 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scales = torch.arange(first, first + N)[:, None].expand(N, K // 32).byte()
    size = 2.0 ** (95 - first) if mode[1] == torch.bfloat16 else 1
    a = (size * torch.eye(K)[::47]).to(mode[1])
    assert _check(run, mode, a, codes, scales, a.new_zeros(N)).count_nonzero() or first == 0


@pytest.mark.parametrize("byte", [0, 100, 134, 255])
def test_one_group_with_a_far_scale(run, mode, byte):
    a, codes, scales, bias = _inputs(3, mode)
    scales[40, 7], codes[9, 16:32], scales[9, 1] = byte, 0, 0
    output = _check(run, mode, a, codes, scales, bias)
    assert output.isnan().any(0).nonzero().flatten().tolist() == [40] * (byte == 255)


def test_nan_or_inf_spoils_its_own_row_only(run, mode):
    a, *weight = _inputs(7, mode)
    clean = _product(run, mode, a, *weight)
    a[1, 0], a[3, 319], a[6, 101] = torch.nan, torch.inf, -torch.inf
    output = _product(run, mode, a, *weight)
    assert not output[[1, 3, 6]].isfinite().any()
    assert torch.equal(output[[0, 2, 4, 5]], clean[[0, 2, 4, 5]])


def test_the_layer_pads_k_too(run, mode):
    a, codes, scales, bias = _inputs(2, mode)
    a, codes, scales = a[:, :288], codes[:, :144], scales[:, :9]
    output = run(mxfp4mm.Linear.from_quantized(codes, scales, bias, activation_bits=mode[0]), a)
    assert not expected.fault(output, a, codes, scales, bias, mode[0], torch.bfloat16)
