"""One rank's experts in the batched layout of DeepEP's low-latency mode, on our kernels and Humming's: µs in a graph.

An exchange needs several GPUs, so a stand-in hands vLLM's layer the rows that one would deliver, and costs nothing.
"""

import argparse
import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import contest
import torch
from layers import Layer
from tabulate import tabulate
from torch import Tensor
from vllm_layers import build

from mxfp4mm.bench import machine, timing

LAYERS = {
    "DeepSeek-V4-Flash, 32 experts": Layer(32, 6, 4096, 2048, limit=10.0),
    "Kimi-K3, 28 experts": Layer(28, 16, 3584, 3072, "situ"),
}
PEERS = {"mxfp4mm-16": "humming", "mxfp4mm-8": "humming-8"}
CAPACITY = 1536


def _entry(shape: Layer, means: Sequence[int], backend: str) -> Iterator[Any]:
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig, modular_kernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    class Delivered(BatchedPrepareAndFinalize):
        def prepare(self, *_: Any, **__: Any) -> tuple:
            return self.rows, None, modular_kernel.ExpertTokensMetadata(self.counts, None), None, None

        def finalize(self, _: Tensor, results: Tensor, *__: Any) -> None:
            self.results = results

    exchange = Delivered(CAPACITY, shape.experts, 1, 0)
    with (
        mock.patch.object(FusedMoEConfig, "activation_format", exchange.activation_format),
        mock.patch(
            "vllm.model_executor.layers.fused_moe.oracle.base.maybe_make_prepare_finalize", return_value=exchange
        ),
    ):
        layer, context = build(shape, backend, CAPACITY)
    experts, width = layer.routed_experts, layer.moe_config.hidden_dim
    torch.manual_seed(0)
    exchange.rows = torch.randn((shape.experts, CAPACITY, width), dtype=torch.bfloat16, device="cuda")

    def calls(mean: int) -> list[Any]:
        """Counts vary about their mean, as those of independent choices do."""
        tokens = max(round(mean * shape.experts / shape.chosen), 1)
        ids = torch.zeros((tokens, shape.chosen), dtype=torch.int32, device="cuda")
        arguments = experts, exchange.rows[0, :tokens], ids.float(), ids, None, None

        def call(counts: Tensor) -> None:
            exchange.counts = counts
            with context(tokens):
                experts.quant_method.apply(*arguments)

        draws = torch.randint(shape.experts, (4, mean * shape.experts), generator=torch.Generator().manual_seed(mean))
        return [functools.partial(call, draw.bincount(minlength=shape.experts).int().cuda()) for draw in draws]

    for mean in (*sorted(means, reverse=True), 64):
        calls(mean)[0]()
    output = exchange.results[:, :16].float().cpu().numpy()
    yield None
    yield [timing.graph_microseconds({0: calls(mean)}, 5)[0] for mean in means], output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2**power for power in range(9)], help="an expert")
    means = parser.parse_args().tokens
    if not 0 < min(means) <= max(means) <= 256:
        parser.error("--tokens must be from 1 to 256")
    contest.require_gpu()
    os.environ["VLLM_HUMMING_MOE_GEMM_TYPE"] = "grouped_masked"  # vLLM offers Humming's batched kernel only then.
    runs = [(name, who) for name in LAYERS for pair in PEERS.items() for who in pair]
    results = contest.run([(who, functools.partial(_entry, LAYERS[name], means)) for name, who in runs])
    rows = []
    for (name, ours), (_, peer), own, theirs in zip(runs[0::2], runs[1::2], results[0::2], results[1::2], strict=True):
        if own and theirs:
            gain = statistics.geometric_mean(y / x for x, y in zip(own[0], theirs[0], strict=True))
            distance = torch.from_numpy(own[1] - theirs[1]).norm() / torch.from_numpy(theirs[1]).norm()
            rows += [
                [name, ours, *map(round, own[0]), f"{gain:.3f}", f"{distance:.1%}"],
                [name, peer, *map(round, theirs[0])],
            ]
    print(
        f"{machine.headline()}\n\n{tabulate(rows, ['Layer', '', *map(str, means), 'Gain', 'Differs'], 'pipe', '.2f')}"
    )
    if None in results:
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
