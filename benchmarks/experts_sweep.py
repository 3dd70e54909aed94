"""Each kind of Hopper's plans for experts, timed: the CSV of `tuning/` that the chooser's limits are set from."""

import argparse
import csv
import functools
import itertools
import sys
from unittest import mock

import contest
import torch
from layers import LAYERS, NVFP4_LAYERS, Layer, inputs, named_layer
from random_models import random_mxfp4, random_nvfp4

import mxfp4mm
from mxfp4mm.bench import machine, timing
from mxfp4mm.experts import pack_experts
from mxfp4mm.kernels.common.compiling import compile_together
from mxfp4mm.kernels.common.repacking import served_layout
from mxfp4mm.kernels.hopper.heuristics.experts import KINDS, choose_experts, experts_config, suits_skinny
from mxfp4mm.kernels.moe.plan import build
from mxfp4mm.kernels.moe.problem import Batch, Mixture, Weights
from mxfp4mm.kernels.moe.scratch import Scratch

ROWS = (0, 0.125, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 16, 24, 32, 40, 48, 64, 128)  # of an expert, in the mean; 0 is one token
_WITHOUT = _NO_HANDOVER, _UNSPLIT, _UNNARROWED, _UNROUNDED, _UNCOMBINED = (
    "chosen_without_handover",
    "chosen_unsplit",
    "chosen_unsplit_and_unnarrowed",
    "chosen_unrounded",
    "chosen_with_a_launch_to_add",
)


def _mixture(shape: Layer, rows: float, bits: int) -> Mixture:
    tokens, sizes = max(round(rows * shape.experts / shape.chosen), 1), (shape.experts, shape.experts, *shape[2:4])
    is_interleaved = shape.activation == "swigluoai"
    mixture = Mixture(tokens, shape.chosen, *sizes, mxfp4mm.Gate(), is_interleaved, bits, is_gated=shape.parts == 2)
    layout = served_layout(bits, mixture.dtype, of_experts=True)
    return mixture._replace(format="nvfp4" if shape.is_nvfp4 else "mxfp4", layout=layout)


def _weights(shape: Layer) -> list[Weights]:
    """Random codes serve in any layout."""
    sizes = (shape.parts * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    draw = random_nvfp4 if shape.is_nvfp4 else random_mxfp4
    drawn = (draw(shape.experts, *size, device="cuda") for size in sizes)
    return [Weights(*pack_experts(codes, scales, *(1 / x for x in rest)), None) for codes, scales, *rest in drawn]


def _plans(mixture: Mixture) -> dict[str, functools.partial]:
    """Those that could be the fastest, and the chosen one without each of its refinements."""
    rows = mixture.rows_per_expert
    kinds = (kind for kind, tallest in KINDS.items() if tallest / 384 <= rows <= tallest * 2)
    configs = {kind: experts_config(mixture, kind) for kind in kinds}
    chosen = choose_experts(mixture)
    if chosen.block_m > 1 and chosen.handed:
        configs[_NO_HANDOVER] = chosen._replace(handed=0)
    with mock.patch.object(Mixture, "most_splits", return_value=1):
        unsplit = choose_experts(mixture)
    with mock.patch.multiple(choose_experts.__module__, _FEW_CTAS=0, _FEW_WAVES=0):
        wide = choose_experts(mixture)
    if chosen.down.combines:
        with mock.patch(f"{choose_experts.__module__}._combining", return_value=None):
            configs[_UNCOMBINED] = choose_experts(mixture)
    if unsplit != chosen:
        configs[_UNSPLIT] = unsplit
    if wide != unsplit:
        configs[_UNNARROWED] = wide
    plans = {name: functools.partial(build, mixture, config) for name, config in configs.items()}
    if mixture.activation_bits == 8 and suits_skinny(unrounded := mixture._replace(activation_bits=16)):
        plans[_UNROUNDED] = functools.partial(build, unrounded, choose_experts(unrounded))
    return plans


def _times(shape: Layer, mixture: Mixture, weights: list[Weights], skewed: bool) -> dict[str, float]:
    best = [(x, logits.float().topk(shape.chosen)) for x, logits in inputs(shape, mixture.tokens, skewed)[:8]]
    batches, out = [Batch(x, top.indices, top.values.softmax(1)) for x, top in best], torch.empty_like(best[0][0])
    runs = {kind: plan() for kind, plan in _plans(mixture).items()}
    rounds = {
        kind: [functools.partial(run, batch, *weights, out, Scratch(out.device)) for batch in batches]
        for kind, run in runs.items()
    }
    return timing.graph_microseconds(rounds, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=named_layer, help="E,K,H,I[,ACTIVATION]; default: eight models'")
    shapes = [shape for _, shape in parser.parse_args().layers or (LAYERS | NVFP4_LAYERS).items()]
    contest.require_gpu()
    mixtures = {
        shape: [_mixture(shape, rows, bits) for bits in ((16,) if shape.is_nvfp4 else (16, 8)) for rows in ROWS]
        for shape in shapes
    }
    compile_together(plan for mixture in itertools.chain(*mixtures.values()) for plan in _plans(mixture).values())
    print(
        *(f"# {name}: {value}" for name, value in (machine.describe() | {"mxfp4mm": mxfp4mm.__version__}).items()),
        sep="\n",
    )
    columns = ["tokens", "top_k", "experts", "hidden", "inner", "activation_bits", "is_gated"]
    names = [*columns, "format", "skewed", *KINDS, *_WITHOUT]
    writer = csv.DictWriter(sys.stdout, names, lineterminator="\n")
    writer.writeheader()
    for shape, of_shape in mixtures.items():
        weights = _weights(shape)
        for mixture, skewed in itertools.product(dict.fromkeys(of_shape), (0, 1)):
            times = {kind: f"{time:.1f}" for kind, time in _times(shape, mixture, weights, bool(skewed)).items()}
            sizes = {name: int(getattr(mixture, name)) for name in columns}
            writer.writerow(sizes | {"format": mixture.format, "skewed": skewed} | times)


if __name__ == "__main__":
    main()
