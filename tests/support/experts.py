"""Layers of experts and their routing, and the check against float64."""

import torch
from torch.nn.functional import pad

from mxfp4mm import Experts, reference
from mxfp4mm.bench import expected

NAMED_GATES = {"silu": expected.silu_gate, "gpt_oss": expected.gpt_oss_gate}


def dense_weights(experts, hidden, inner):
    """gate_up, down and their biases, from a formula, so that saved files can be checked on any torch."""

    def matrices(n, k):
        expert, row, column = torch.meshgrid(*map(torch.arange, (experts, n, k)), indexing="ij")
        values = ((expert * 53 + row * 37 + column * 11 + row * column) % 29 - 14) / 32
        return values * 2.0 ** ((row + column // 32) % 3 - 2)

    up, down = matrices(2 * inner, hidden), matrices(hidden, inner)
    return tuple(x.bfloat16() for x in (up, down, 4 * up[:, :, 1], 4 * down[:, :, 2]))


def random_routing(tokens, experts, choices, dtype=torch.bfloat16, hidden=96):
    generator = torch.Generator().manual_seed(tokens)
    best = torch.rand((tokens, experts), generator=generator).topk(choices)
    return torch.randn((tokens, hidden), generator=generator).to(dtype), best.indices, best.values.softmax(1).to(dtype)


def check(run, dense, routing, gate="gpt_oss", bits=16, formula=None, **options):
    """The layer's output, once it has been compared with `formula`'s, or the named gate's."""

    def projection(weight, bias):
        padded = pad(weight, (0, -weight.shape[2] % 32)).flatten(0, 1)
        return *(x.unflatten(0, weight.shape[:2]) for x in reference.quantize(padded)), bias

    output = run(Experts.from_dense(*dense, gate=gate, activation_bits=bits, **options), *routing)
    up, down = projection(*dense[0::2]), projection(*dense[1::2])
    fault = expected.experts_fault(output, *routing, up, down, formula or NAMED_GATES[gate], bits)
    assert not fault, fault
    return output
