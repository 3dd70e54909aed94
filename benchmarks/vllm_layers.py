"""A whole layer of experts inside vLLM, its top-k included, on our kernels and on vLLM's: µs in a CUDA graph."""

import argparse
import contextlib
import copy
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import contest
import flashinfer_layer
import torch
from layers import LAYERS, NVFP4_LAYERS, Layer, inputs, named_layer
from random_models import NVFP4, random_mxfp4, random_nvfp4
from tabulate import tabulate
from torch import Tensor

from mxfp4mm.bench import baselines, machine, timing

PEERS = {"mxfp4mm": ("triton", "humming", "marlin", "flashinfer"), "mxfp4mm-8": ("humming-8", "flashinfer-8")}
_COMPARED_TOKENS, _REST_SECONDS = 128, 0.05


def _fill(experts: Any, shape: Layer) -> None:
    """The same random weights for every back end, each of which may have padded its own."""
    torch.manual_seed(0)
    for name, n, k in (("w13", shape.parts * shape.inner, shape.hidden), ("w2", shape.hidden, shape.inner)):
        codes, scales, *reciprocal = (random_nvfp4 if shape.is_nvfp4 else random_mxfp4)(
            shape.experts, n, k, device="cuda"
        )
        if reciprocal:
            getattr(experts, f"{name}_weight_global_scale").data[:] = reciprocal[0]
            getattr(experts, f"{name}_input_global_scale").data[:] = 1
        tensors = {"weight_packed" if reciprocal else "weight": codes, "weight_scale": scales}
        halves = shape.parts if name == "w13" and shape.activation != "swigluoai" else 1
        for kind, tensor in (tensors | {"bias": torch.randn((shape.experts, n), device="cuda")}).items():
            if (parameter := getattr(experts, f"{name}_{kind}", None)) is not None:
                source = tensor.unflatten(1, (halves, -1))
                parameter.data.unflatten(1, (halves, -1))[tuple(map(slice, source.shape))] = source


@contextlib.contextmanager
def one_rank(most_tokens: int, **kernel_config: str) -> Iterator[Any]:
    """vLLM's settings, current, for layers outside an engine."""
    from vllm import config, distributed, plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    plugins.load_general_plugins()
    settings = config.VllmConfig(device_config=config.DeviceConfig("cuda"))
    vars(settings.kernel_config).update(kernel_config)
    settings.scheduler_config.max_num_batched_tokens = most_tokens
    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/meeting", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device("cuda", 0))
        yield settings


def build(shape: Layer, backend: str, most_tokens: int) -> tuple[Any, Callable]:
    """vLLM's layer, and the context that a call of so many tokens needs."""
    from vllm import config, forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    is_gpt_oss = shape.activation == "swigluoai"
    with one_rank(
        most_tokens, moe_backend="triton_unfused" if backend == "triton" and not is_gpt_oss else backend
    ) as settings:
        if shape.is_nvfp4:
            quantization = get_quantization_config("compressed-tensors").from_config(copy.deepcopy(NVFP4))
        else:
            quantization = get_quantization_config("gpt_oss_mxfp4" if is_gpt_oss else "mxfp4")()
        with torch.device("cuda"):
            layer = FusedMoEFactory(
                *shape[:4],
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                ckpt_names=("gate_proj", "down_proj", "up_proj" if shape.parts == 2 else None),
                prefix="layers.0.experts",
                activation=shape.activation,
                has_bias=is_gpt_oss,
                swiglu_limit=shape.limit,
                **shape.router_options(),
                **{"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
                if shape.activation == "situ"
                else {},
            )
        _fill(layer.routed_experts, shape)
        for module in layer.modules():
            if method := vars(module).get("quant_method"):
                method.process_weights_after_loading(module)

    @contextlib.contextmanager
    def context(tokens: int) -> Iterator[None]:
        with config.set_current_vllm_config(settings), forward_context.set_forward_context(None, settings, tokens):
            yield

    return layer, context


def _floor_calls(shape: Layer, routed: Sequence[tuple[Tensor, Tensor]]) -> list[Callable]:
    """One launch each, which reads as many experts as the routing chooses in the mean."""
    chosen = round(statistics.fmean(len(logits.topk(shape.chosen).indices.unique()) for _, logits in routed))
    memory = torch.randint(256, (shape.experts, shape.expert_bytes), dtype=torch.uint8, device="cuda")
    starts = (turn * chosen % (shape.experts - chosen + 1) for turn in range(len(routed)))
    return [
        baselines.floor_call(routed[0][0][:1], memory[start : start + chosen].view(2, -1), memory[0, :16])
        for start in starts
    ]


def _after_a_rest(rounds: dict[str, list], replays: int) -> dict[str, float]:
    """A card that has just met its power limit runs the next cell up to a quarter slower."""
    time.sleep(_REST_SECONDS)
    return timing.graph_microseconds(rounds, replays)


def _entry(shape: Layer, counts: Sequence[int], skews: Sequence[bool], replays: int, backend: str) -> Iterator[Any]:
    if is_tuned := backend.startswith("flashinfer"):
        flashinfer_layer.load()
        yield None
        layer, context = flashinfer_layer.build(shape, backend.endswith("8"), [*counts, _COMPARED_TOKENS])
    else:
        layer, context = build(shape, backend, max(*counts, _COMPARED_TOKENS))

    def call(x: Tensor, logits: Tensor) -> Tensor:
        with context(len(x)):
            return layer(x, logits)[:, : shape.hidden]

    for tokens in sorted(counts, reverse=True):
        call(*inputs(shape, tokens, False)[0])
    output = call(*inputs(shape, _COMPARED_TOKENS, False)[0]).float().cpu().numpy()
    torch.cuda.empty_cache()
    if not is_tuned:
        yield None
    times: dict = {cell: {} for cell in itertools.product(skews, counts)}
    for skewed, tokens in times:
        calls = [functools.partial(call, *pair) for pair in inputs(shape, tokens, skewed)]
        times[skewed, tokens] |= _after_a_rest({"layer": calls}, replays)
    for skewed, tokens in times:  # These come last, so that every back end meets the card in the same state.
        if backend == "auto" and tokens < 1024:
            reads = _floor_calls(shape, inputs(shape, tokens, skewed))
            times[skewed, tokens] |= _after_a_rest({"floor": reads}, replays)
    yield times, output


def _print(results: dict[str, dict[str, Any]], counts: Sequence[int], skewed: bool) -> None:
    rows, gains = [], {ours: [] for ours in PEERS}  # type: list[list], dict[str, list[float]]
    for name, of_layer in results.items():
        times = {
            who: [result[0][skewed, tokens]["layer"] for tokens in counts] for who, result in of_layer.items() if result
        }
        outputs = {who: torch.from_numpy(of_layer[who][1]) for who in times}
        if first_result := next(iter(of_layer.values())):
            rows.append([name, "floor", *(first_result[0][skewed, tokens].get("floor") for tokens in counts)])
        for who, output in outputs.items():
            first = next(iter(outputs.values()))
            rows.append([name, who, *times[who], f"{(output - first).norm() / first.norm():.1%}"])
        for ours, peers in PEERS.items():
            if ours in times and (theirs := [times[peer] for peer in peers if peer in times]):
                gains[ours] += [min(others) / own for own, *others in zip(times[ours], *theirs, strict=True)]
    print(f"\n{'Skewed' if skewed else 'Uniform'} routing\n")
    print(tabulate(rows, ["Layer", "", *map(str, counts), "Differs from the first"], "pipe", ".1f"))
    for ours, ratios in gains.items():
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"\nThe best peer's time over {ours}'s: {mean:.3f} (worst {min(ratios):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "layers", nargs="*", type=named_layer, help=f"E,K,H,I[,ACTIVATION]; default: {' '.join(LAYERS)}"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 1024, 8192])
    everyone = [name for ours, peers in PEERS.items() for name in (ours, *peers)]
    parser.add_argument("--contenders", nargs="+", choices=contest.CONTENDERS, default=everyone)
    parser.add_argument("--skew", action="store_true", help="again, with half the choices on a tenth of the experts")
    parser.add_argument("--nvfp4", action="store_true", help=f"by default on {' '.join(NVFP4_LAYERS)}")
    parser.add_argument("--together", type=int, default=1, help="layers that start at once, if memory allows")
    parser.add_argument("--replays", type=int, default=5, help="of each graph; some hundreds meet the power limit")
    options = parser.parse_args()
    named = options.layers or (NVFP4_LAYERS if options.nvfp4 else LAYERS).items()
    shapes = [(name, shape._replace(is_nvfp4=options.nvfp4)) for name, shape in named]
    if min(*options.tokens, options.together, options.replays) < 1:
        parser.error("--tokens, --together and --replays must be positive")
    contest.require_gpu()
    skews, results = [False, True][: 1 + options.skew], {}  # type: list[bool], dict[str, dict[str, Any]]
    for first in range(0, len(shapes), options.together):
        heat = [(*named, who) for named in shapes[first : first + options.together] for who in options.contenders]
        heat = [run for run in heat if (run[1].activation, run[2]) != ("situ", "triton")]  # It lacks that gate.
        heat = [run for run in heat if not options.nvfp4 or run[2] in ("mxfp4mm", "humming", "marlin")]
        entries = [
            (who, functools.partial(_entry, shape, options.tokens, skews, options.replays)) for _, shape, who in heat
        ]
        for (name, _, who), result in zip(heat, contest.run(entries), strict=True):
            results.setdefault(name, {})[who] = result
    print(machine.headline())
    for skewed in skews:
        _print(results, options.tokens, skewed)
    if any(result is None for of_layer in results.values() for result in of_layer.values()):
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
