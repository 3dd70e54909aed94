"""What a layer of experts compiles to, for GPUs that need not be here."""

import re
from pathlib import Path

import pytest
import torch
from triton.backends.compiler import GPUTarget

from mxfp4mm import Gate
from mxfp4mm.bench import offline, resources
from mxfp4mm.kernels import hopper
from mxfp4mm.kernels.moe.problem import Mixture
from mxfp4mm.kernels.moe.router import Routing, routing_launcher

BF16, FP16 = torch.bfloat16, torch.float16
CLAMPED, CAPPED = Gate(alpha=1.702, gate_limit=7, up_limit=7, up_offset=1), Gate(gate_cap=4, up_cap=25)
MULTIPLIES = "grouped_kernel", "skinny_experts_kernel", "skinny_combine_kernel"


def _gpt_oss(tokens, bits=16, dtype=BF16):
    return Mixture(tokens, 4, 32, 32, 2880, 2880, CLAMPED, True, bits, dtype, up_bias_type=dtype, down_bias_type=dtype)


def _kimi(tokens, bits=16, dtype=BF16):
    return Mixture(tokens, 16, 896, 896, 3584, 384, CAPPED, False, bits, dtype)


def _name(mixture):
    mode = mixture.activation_bits, str(mixture.dtype)[6:], mixture.format, mixture.layout
    return "-".join(map(str, (mixture.experts, mixture.tokens, *mode)))


def _assert_lean(mixture):
    launches = offline.compile_experts(offline.HOPPER, mixture)
    assert sum(launch.name in MULTIPLIES for launch in launches) == 2
    assert not any(map(resources.serialises_mmas, launches))
    assert not any(map(resources.misencodes_copies, launches))
    assert not any(map(resources.loaders_multiply_wide, launches))
    assert not any(map(resources.spills, launches))


@pytest.mark.parametrize(
    "mixture",
    [
        _gpt_oss(1)._replace(layout="repacked"),
        _gpt_oss(256)._replace(layout="repacked"),
        _gpt_oss(8, 16, FP16),
        _kimi(8, 4),
        _kimi(2)._replace(layout="spread", down_bias_type=BF16),
        _kimi(4, 16, FP16)._replace(top_k=6, format="nvfp4", down_bias_type=FP16),
        _kimi(1024, 8),
        _kimi(8)._replace(layout="spread"),
        _kimi(1024, 8)._replace(layout="spread"),
        _gpt_oss(1024, 8)._replace(layout="spread"),
        _kimi(8192),
        _kimi(8192, 8)._replace(experts=28, capacity=4096, weight_type=None),
        _kimi(24)._replace(inner=176, format="nvfp4"),
        _gpt_oss(512)._replace(format="nvfp4"),
        _kimi(1)._replace(format="nvfp4", gate=Gate("relu2"), is_gated=False),
    ],
    ids=_name,
)
@pytest.mark.shared_out
def test_hoppers_kernels_keep_their_registers_and_their_mmas_in_flight(mixture):
    _assert_lean(mixture)


@pytest.mark.parametrize(
    "mixture",
    [_gpt_oss(128, 16, FP16), _gpt_oss(128, 8), _gpt_oss(8192, 8), _kimi(16)._replace(inner=128, down_bias_type=BF16)],
    ids=_name,
)
def test_so_do_those_with_the_fewest_to_spare_on_every_triton(mixture):
    _assert_lean(mixture)


@pytest.mark.parametrize(
    "mixture", [_gpt_oss(1, 4), _gpt_oss(8192, 4), _gpt_oss(8192, 16), _kimi(1024, 8), _kimi(8192, 8, FP16)], ids=_name
)
@pytest.mark.shared_out
def test_gfx950_uses_the_scaled_mfma_for_rounded_activations_and_does_not_spill(mixture):
    launches = offline.compile_experts(offline.GFX950, mixture)
    multiplies = [resources.gfx950_assembly(launch) for launch in launches if launch.name == "_experts_kernel"]
    assert ["v_mfma_scale" in code for code in multiplies] == [mixture.activation_bits != 16] * 2
    assert not any(map(resources.spills, launches))


@pytest.mark.parametrize("target", [GPUTarget("cuda", 80, 32), GPUTarget("hip", "gfx942", 64)], ids=["80", "gfx942"])
@pytest.mark.shared_out
def test_older_gpus_need_no_more_than_64_kib(target):
    assert max(launch.metadata.shared for launch in offline.compile_experts(target, _gpt_oss(8192, 8))) <= 64 * 1024


@pytest.mark.parametrize(("experts", "groups"), [(256, 8), (2048, None)])
def test_hoppers_top_k_compiles_and_fits_the_shared_memory_that_a_launch_gets_unasked(experts, groups):
    types, launches = (torch.float32, torch.float32, None, torch.int32, torch.float32), []
    with offline.standing_in(offline.HOPPER, launches.append):
        start = routing_launcher(Routing(8, groups=groups), 1, experts, types, True)
        start(*(kind and torch.empty(experts, dtype=kind, device="meta") for kind in types))
    declared = re.search(r"lists\[(\d+)\]", Path(launches[0].files["ptx"]).read_text())
    assert int(declared[1]) + launches[0].metadata.shared <= 48 * 1024


def test_tiles_follow_the_share_of_ids_that_a_rank_holds():
    rank = Mixture(1024, 6, 96, 384, 7168, 3072, Gate(), False)
    assert hopper.choose_experts(rank) == hopper.choose_experts(rank._replace(experts=384))
    assert hopper.choose_experts(rank).block_m < hopper.choose_experts(rank._replace(all_experts=96)).block_m


def test_an_sm_has_room_for_only_its_share_of_one_tokens_ctas():
    """With room for four, those of the down multiply crowded on a third of the card, and took twice as long."""
    launches = offline.compile_experts(offline.HOPPER, _gpt_oss(1)._replace(layout="repacked"))[:2]
    shares = [(launch.grid[0], 228 * 1024 // (launch.metadata.shared + 1024)) for launch in launches]
    assert shares == [(360, 3), (360, 3)]
