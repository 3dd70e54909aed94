"""Every gate, against its formula in float64."""

import pytest
import torch
from torch.nn import functional as F

from mxfp4mm import Gate

from ..support.experts import check, dense_weights, random_routing
from ..support.modes import EXPERTS

FORMULAS = {
    Gate(gate_limit=2, up_limit=2): lambda g, u: F.silu(g.clamp(max=2)) * u.clamp(-2, 2),
    Gate(activation_limit=1, up_limit=1): lambda g, u: F.silu(g).clamp(max=1) * u.clamp(-1, 1),
    Gate(gate_cap=4, up_cap=25): lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    Gate(alpha=1.702, up_offset=1): lambda g, u: g * (1.702 * g).sigmoid() * (u + 1),
    Gate("gelu"): lambda g, u: F.gelu(g) * u,
    Gate("gelu_tanh"): lambda g, u: F.gelu(g, approximate="tanh") * u,
    Gate("relu"): lambda g, u: g.relu() * u,
    Gate("relu2"): lambda g, u: g.relu() ** 2 * u,
}


@pytest.mark.parametrize("run", EXPERTS)
@pytest.mark.parametrize("gate", FORMULAS, ids=str)
def test_a_gate_agrees_with_its_formula(run, gate):
    interleaved = list(FORMULAS).index(gate) % 2 == 1

    def formula(rows):
        return FORMULAS[gate](*((rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)))

    # fp16 is fine enough to show a wrong constant.
    routing = random_routing(6, 5, 3, torch.float16)
    check(run, dense_weights(5, 96, 72), routing, gate, formula=formula, interleaved=interleaved)
