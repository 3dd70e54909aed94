"""A dense model's four linear layers in NVFP4 inside vLLM, on our kernels and on vLLM's: µs in a CUDA graph."""

import argparse
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import contest
import torch
from random_models import NVFP4, random_nvfp4
from tabulate import tabulate
from vllm_layers import one_rank

from mxfp4mm.bench import machine, timing

QWEN3_14B = ("7168,5120", "5120,5120", "34816,5120", "5120,17408")
_BYTES = 200e6  # Copies of a layer take turns, so that no cache holds it.
_CALLS = 64  # in a graph of few tokens. With fewer, the host could not launch graphs as fast as they run.


def _layer(n: int, k: int) -> Any:
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = get_quantization_config("compressed-tensors").from_config(copy.deepcopy(NVFP4))
    with torch.device("cuda"):
        layer = ColumnParallelLinear(k, n, False, params_dtype=torch.bfloat16, quant_config=config, prefix="up_proj")
    torch.manual_seed(0)
    for name, tensor in zip(("packed", "scale", "global_scale"), random_nvfp4(n, k, device="cuda"), strict=True):
        getattr(layer, f"weight_{name}").data[:] = tensor
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _entry(shapes: Sequence[tuple[int, int]], counts: Sequence[int], backend: str) -> Iterator[Any]:
    with one_rank(max(counts), linear_backend=backend):
        rounds, outputs = {}, []
        for n, k in shapes:
            copies = [_layer(n, k) for _ in range(min(int(_BYTES / (n * k / 2)) + 1, 32))]
            for m in counts:
                x = torch.randn((m, k), generator=torch.Generator().manual_seed(m)).bfloat16().cuda()
                turns = max(_CALLS // len(copies), 1) if m <= 512 else 1
                rounds[m, n, k] = [functools.partial(layer, x) for layer in copies] * turns
                outputs.append(copies[0](x)[0][-1].float().cpu())
        yield None
        times = {key: timing.graph_microseconds({0: calls}, 5)[0] for key, calls in rounds.items()}
        yield times, torch.cat(outputs).numpy()


def _shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split(","))
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=_shape, metavar="N,K", help=f"default: {' '.join(QWEN3_14B)}")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192])
    options, contenders = parser.parse_args(), ("mxfp4mm", "humming", "marlin")
    contest.require_gpu()
    shapes = options.shapes or list(map(_shape, QWEN3_14B))
    results = contest.run([(name, functools.partial(_entry, shapes, options.tokens)) for name in contenders])
    finished = {name: result for name, result in zip(contenders, results, strict=True) if result}
    rows, first = [], torch.from_numpy(next(iter(finished.values()))[1]) if finished else torch.empty(0)
    for name, (times, output) in finished.items():
        sums = (sum(times[m, n, k] for n, k in shapes) for m in options.tokens)
        rows.append([name, *sums, f"{(torch.from_numpy(output) - first).norm() / first.norm():.1%}"])
    print(f"{machine.headline()}; summed over the layers\n")
    print(tabulate(rows, ["M", *map(str, options.tokens), "Differs from the first"], "pipe", ".1f"))
    if None in results:
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
