"""What an engine asks of a layer of experts, against float64."""

import pytest
import torch

from mxfp4mm import Gate, reference
from mxfp4mm.bench import expected
from mxfp4mm.kernels.moe.problem import Mixture, Weights
from mxfp4mm.serving import layers
from mxfp4mm.serving.packing import pack_weights

from ..support.experts import dense_weights, random_routing
from ..support.modes import EXPERTS
from ..support.paths import room_on_the_gpu

EXPERT_COUNT, HIDDEN, INNER = 5, 256, 96
GPT_OSS = Gate(alpha=1.702, gate_limit=7, up_limit=7, up_offset=1)
WAYS = [way for way in EXPERTS if "repacked" not in way.id]  # These layers repack their own codes.
everywhere = pytest.mark.parametrize("run", WAYS)
_UNSORTED = "hopper-unsorted", "hopper-combining"
sorted_ways = pytest.mark.parametrize("run", [way for way in WAYS if not way.id.startswith(_UNSORTED)])
# Servers of fp16, and those on AMD, hold nibbles.
every_mode = pytest.mark.parametrize(
    ("mode", "layout"), [("16", "repacked"), ("8", "spread"), ("fp8", "spread"), ("8", "nibbles"), ("fp8", "nibbles")]
)


def _projections():
    up, down, *biases = dense_weights(EXPERT_COUNT, HIDDEN, INNER)
    return [
        (*(x.unflatten(0, weight.shape[:2]) for x in reference.quantize(weight.flatten(0, 1))), bias)
        for weight, bias in zip((up, down), biases, strict=True)
    ]


def _layer(device, bits, layout, top_k, interleaved=True, **options):
    up, down = (Weights(*(x.to(device) for x in (*pack_weights(layout, *of[:2]), of[2]))) for of in _projections())
    sizes = 512, top_k, EXPERT_COUNT, 2 * EXPERT_COUNT, HIDDEN, INNER
    types = {"up_bias_type": torch.bfloat16, "down_bias_type": torch.bfloat16}
    mixture = Mixture(*sizes, GPT_OSS if interleaved else Gate(), interleaved, bits, layout=layout, **types, **options)
    return layers.ExpertLayer(mixture, up, down)


def _guarded(layer, tokens, device):
    """A workspace of just the stated size, whose bytes are NaNs, and which does not start on a line."""
    return torch.full((layers.workspace_bytes(layer.longest, tokens) + 16,), 255, dtype=torch.uint8, device=device)[16:]


def _as_fp8(x):
    """As an exchange sends it: a scale for each 128 values, column-major. Powers of two survive our rounding."""
    scales = 2.0 ** (torch.arange(x.numel() // 128) % 3).view(*x.shape[:-1], -1)
    values = x.float().round()
    return values.to(torch.float8_e4m3fn), scales.mT.contiguous().mT, values * scales.repeat_interleave(128, -1)


def _standard(x, ids, weights, expert_map, x_scales, bits, layout):
    layer = _layer(x.device, bits, layout, ids.shape[1])
    out, workspace = torch.full_like(x, torch.nan, dtype=torch.bfloat16), _guarded(layer, len(x), x.device)
    layers.run_experts(layer, x, ids, weights, out, expert_map=expert_map, x_scales=x_scales, workspace=workspace)
    return out


@everywhere
@pytest.mark.parametrize("tokens", [1, 15, 16, 90])
@every_mode
def test_a_rank_with_scattered_experts_and_rows_of_padding(run, tokens, mode, layout):
    x, ids, weights = random_routing(tokens, 10, 3, hidden=HIDDEN)
    sent, x_scales, x = _as_fp8(x) if mode == "fp8" else (x.sign(), None, x.sign())
    expert_map = torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3, -1, 4], dtype=torch.int32)
    ids[0, 0], ids[2::5] = 9, -1
    sent.view(torch.uint8)[2::5] = 255
    bits = 16 if mode == "16" else 8
    out = run(_standard, sent, ids, weights, expert_map, x_scales, bits, layout)
    local, bits = expert_map[ids].where(ids >= 0, -1), 16 if mode == "8" and tokens <= 15 else bits
    assert not expected.experts_fault(out, x.bfloat16(), local, weights, *_projections(), expected.gpt_oss_gate, bits)


def _with_own_down(x, ids, weights, codes, scales):
    layer = _layer(x.device, 8, "spread", 1)
    layer = layer._replace(down=Weights(*pack_weights("spread", codes, scales), 0 * layer.down.bias))
    layers.run_experts(layer, x, ids, weights, out := torch.empty_like(x))
    return out


@everywhere
@pytest.mark.parametrize(("tokens", "bits"), [(5, 16), (50, 8)])
@pytest.mark.parametrize("scale_bytes", [(125, 126, 127, 128, 129), (70, 100, 150, 180, 255)], ids=["near 1", "far"])
def test_every_spread_code_in_every_place_at_any_scale(run, tokens, bits, scale_bytes):
    """Each expert has one scale, and each token one expert. Unrounded, the cheaper decoder ends at byte 126."""
    codes = torch.randint(256, (EXPERT_COUNT, HIDDEN, INNER // 2), generator=torch.Generator().manual_seed(0)).byte()
    scales = torch.tensor(scale_bytes).byte()[:, None, None].repeat(1, HIDDEN, INNER // 32)
    x, _, weights = random_routing(tokens, EXPERT_COUNT, 1, hidden=HIDDEN)
    routing = x.sign(), torch.arange(tokens)[:, None] % EXPERT_COUNT, weights
    out, up = run(_with_own_down, *routing, codes, scales), _projections()[0]
    assert not expected.experts_fault(out, *routing, up, (codes, scales, None), expected.gpt_oss_gate, bits)


def _batched(x, counts, x_scales, likely_tokens, bits, layout):
    layer = _layer(x.device, bits, layout, 2, capacity=x.shape[1])
    out, workspace = torch.full_like(x, 7, dtype=torch.bfloat16), _guarded(layer, x.shape[1], x.device)
    layers.run_batched_experts(layer, x, counts, likely_tokens, out, x_scales=x_scales, workspace=workspace)
    return out


@sorted_ways
@pytest.mark.parametrize(
    ("counts", "likely_tokens"),
    [([0, 0, 0, 0, 0], 4), ([1, 0, 9, 0, 2], 8), ([72, 8, 0, 47, 17], 1), ([0, 72, 0, 0, 72], 72)],
    ids=["idle", "few", "more than was likely", "full"],
)
@every_mode
def test_the_batched_layout_touches_only_the_counted_rows(run, counts, likely_tokens, mode, layout):
    x = torch.randn((EXPERT_COUNT, 72, HIDDEN), generator=torch.Generator().manual_seed(0)).bfloat16()
    sent, x_scales, x = _as_fp8(x) if mode == "fp8" else (x.sign(), None, x.sign())
    counts, bits = torch.tensor(counts, dtype=torch.int32), 16 if mode == "16" else 8
    in_use = torch.arange(72) < counts[:, None]
    sent.view(torch.uint8)[~in_use] = 255
    out = run(_batched, sent, counts, x_scales, likely_tokens, bits, layout)
    ids = in_use.nonzero()[:, :1]
    routing = x[in_use].bfloat16(), ids, torch.ones_like(ids)
    bits = 16 if mode == "8" and likely_tokens <= 22 else bits
    assert not expected.experts_fault(out[in_use], *routing, *_projections(), expected.gpt_oss_gate, bits)
    assert (out[~in_use] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("likely_tokens", [100, 1000], ids=["short tiles", "tall tiles"])
def test_the_batched_layout_reaches_rows_beyond_4_gib(likely_tokens):
    rows = torch.randn((EXPERT_COUNT, 72, HIDDEN), generator=torch.Generator().manual_seed(0)).bfloat16()
    capacity = 2**32 // (2 * HIDDEN * (EXPERT_COUNT - 1)) + 8
    with room_on_the_gpu():
        x, out = rows.new_zeros(2, EXPERT_COUNT, capacity, HIDDEN, device="cuda")
        x[:, :72] = rows
        counts = torch.full((EXPERT_COUNT,), 72, dtype=torch.int32, device="cuda")
        layers.run_batched_experts(
            _layer(x.device, 16, "repacked", 2, capacity=capacity), x, counts, likely_tokens, out
        )
        x, out = None, out[:, :72].flatten(0, 1).cpu()
    ids = torch.arange(EXPERT_COUNT).repeat_interleave(72)[:, None]
    routing = rows.flatten(0, 1), ids, torch.ones_like(ids)
    assert not expected.experts_fault(out, *routing, *_projections(), expected.gpt_oss_gate, 16)


class _Shifts:
    """An adapter whose effect is that of larger biases. It depends on what it is shown, as LoRA does."""

    def __init__(self, weights):
        self.weights = weights

    def after_up(self, sums):
        sums += 0.5

    def after_down(self, results, gated):
        results += (self.weights.flatten()[:, None] * gated[:, :1]).view(*results.shape[:2], 1)


def _adapted(x, ids, weights, bits, layout, interleaved):
    layer = _layer(x.device, bits, layout, ids.shape[1], interleaved, is_adapted=True)
    out, workspace = torch.empty_like(x), _guarded(layer, len(x), x.device)
    layers.run_experts(layer, x, ids, weights, out, workspace=workspace, adapter=_Shifts(weights))
    return out


@everywhere
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    ("bits", "layout", "interleaved"),
    [(16, "repacked", True), (16, "repacked", False), (8, "spread", False), (8, "nibbles", True)],
)
def test_an_adapter_adds_to_each_multiply(run, tokens, bits, layout, interleaved):
    x, ids, weights = random_routing(tokens, 6, 3, hidden=HIDDEN)
    out = run(_adapted, x := x.sign(), ids, weights, bits, layout, interleaved)
    bits = 16 if tokens == 1 else bits
    (up, up_bias), (down, down_bias) = (
        (reference.dequantize(codes.flatten(0, 1), scales.flatten(0, 1)).double().view(*bias.shape, -1), bias)
        for codes, scales, bias in _projections()
    )
    own, gate = ids.clamp(max=4), expected.gpt_oss_gate if interleaved else expected.silu_gate
    gated = gate(((up[own] @ x.double()[:, None, :, None])[..., 0] + up_bias[own] + 0.5).flatten(0, 1))
    rounded = expected.rounded(gated.bfloat16(), bits).view(tokens, 3, INNER, 1)
    results = (down[own] @ rounded)[..., 0] + down_bias[own] + gated[:, :1].view(tokens, 3, 1)
    wanted = (results * (weights * (ids < EXPERT_COUNT))[..., None]).sum(1)
    assert ((out - wanted).norm(dim=1) <= {16: 0.015, 8: 0.05}[bits] * wanted.norm(dim=1)).all()


def test_fp8_without_its_scales_is_refused():
    x, ids, weights = random_routing(3, 5, 2, hidden=HIDDEN)
    with pytest.raises(ValueError, match=r"its scales must be \[3, 2.0\], got None"):
        layers.run_experts(_layer("cpu", 8, "spread", 2), x.to(torch.float8_e4m3fn), ids, weights, x)


def test_the_workspace_never_shrinks_as_a_batch_grows():
    longest = Mixture(65536, 8, 256, 256, 7168, 2048, Gate(), False)
    sizes = [layers.workspace_bytes(longest, tokens) for tokens in range(0, 65537, 61)]
    assert sizes == sorted(sizes)
    assert sizes[-1] < 1.2 * 2**31
