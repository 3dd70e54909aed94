"""A whole layer of experts inside vLLM, its top-k included, on our kernels and on vLLM's: µs in a CUDA graph."""

import argparse
import contextlib
import copy
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import contest
import torch
from random_models import NVFP4, random_mxfp4, random_nvfp4
from tabulate import tabulate
from torch import Tensor

from mxfp4mm.bench import machine, timing


class Layer(NamedTuple):
    """One rank's share."""

    experts: int
    chosen: int
    hidden: int
    inner: int
    activation: str = "silu"
    limit: float | None = None
    scoring: str = "softmax"  # The others have fp32 logits and a correction bias.
    is_nvfp4: bool = False


LAYERS = {
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, "swigluoai"),
    "gpt-oss-120b": Layer(128, 4, 2880, 2880, "swigluoai"),
    "DeepSeek-V4-Flash/4": Layer(256, 6, 4096, 512, limit=10.0, scoring="sqrtsoftplus"),
    "Kimi-K3/8": Layer(896, 16, 3584, 384, "situ", scoring="sigmoid"),
}
NVFP4_LAYERS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768),
    "Qwen3.5-397B/8": Layer(512, 10, 4096, 128),
    "GLM-5/8": Layer(256, 8, 6144, 256, scoring="sigmoid"),
    "Nemotron-3-Nano": Layer(128, 6, 2688, 1856, "relu2_no_mul", scoring="sigmoid"),
}
PEERS = {"mxfp4mm": ("triton", "humming", "marlin"), "mxfp4mm-8": ("humming-8",)}
_COMPARED_TOKENS = 128


def _layer(text: str) -> Layer:
    if known := (LAYERS | NVFP4_LAYERS).get(text):
        return known
    fields = text.split(",")
    if len(fields) not in (4, 5) or not all(field.isdecimal() and int(field) for field in fields[:4]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither one of {list(LAYERS | NVFP4_LAYERS)} nor E,K,H,I[,ACTIVATION]"
        )
    return Layer._make([*map(int, fields[:4]), *(fields[4:] or ["silu"]), None, "softmax", False])


def _fill(experts: Any, shape: Layer, device: str) -> None:
    """The same random weights for every back end, each of which may have padded its own."""
    torch.manual_seed(0)
    parts = 1 if shape.activation.endswith("_no_mul") else 2
    for name, n, k in (("w13", parts * shape.inner, shape.hidden), ("w2", shape.hidden, shape.inner)):
        codes, scales, *reciprocal = (random_nvfp4 if shape.is_nvfp4 else random_mxfp4)(
            shape.experts, n, k, device=device
        )
        if reciprocal:
            getattr(experts, f"{name}_weight_global_scale").data[:] = reciprocal[0]
            getattr(experts, f"{name}_input_global_scale").data[:] = 1
        tensors = {"weight_packed" if reciprocal else "weight": codes, "weight_scale": scales}
        halves = parts if name == "w13" and shape.activation != "swigluoai" else 1
        for kind, tensor in (tensors | {"bias": torch.randn((shape.experts, n), device=device)}).items():
            if (parameter := getattr(experts, f"{name}_{kind}", None)) is not None:
                source = tensor.unflatten(1, (halves, -1))
                parameter.data.unflatten(1, (halves, -1))[tuple(map(slice, source.shape))] = source


def build(shape: Layer, backend: str, most_tokens: int, device: str = "cuda") -> tuple[Any, Callable]:
    """vLLM's layer, and the context that a call of so many tokens needs."""
    from vllm import config, distributed, forward_context, plugins
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.v1.worker.workspace import init_workspace_manager

    plugins.load_general_plugins()
    is_gpt_oss, settings = shape.activation == "swigluoai", config.VllmConfig(device_config=config.DeviceConfig(device))
    settings.kernel_config.moe_backend = "triton_unfused" if backend == "triton" and not is_gpt_oss else backend
    settings.scheduler_config.max_num_batched_tokens = most_tokens
    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/meeting", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device(device, 0))
        if shape.is_nvfp4:
            quantization = get_quantization_config("compressed-tensors").from_config(copy.deepcopy(NVFP4))
        else:
            quantization = get_quantization_config("gpt_oss_mxfp4" if is_gpt_oss else "mxfp4")()
        with torch.device(device):
            layer = FusedMoEFactory(
                *shape[:4],
                params_dtype=torch.bfloat16,
                quant_config=quantization,
                ckpt_names=("gate_proj", "down_proj", None if shape.activation.endswith("_no_mul") else "up_proj"),
                prefix="layers.0.experts",
                activation=shape.activation,
                has_bias=is_gpt_oss,
                swiglu_limit=shape.limit,
                scoring_func=shape.scoring,
                e_score_correction_bias=None if shape.scoring == "softmax" else torch.zeros(shape.experts),
                **{"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
                if shape.activation == "situ"
                else {},
            )
        _fill(layer.routed_experts, shape, device)
        for module in layer.modules():
            if method := vars(module).get("quant_method"):
                method.process_weights_after_loading(module)

    @contextlib.contextmanager
    def context(tokens: int) -> Iterator[None]:
        with config.set_current_vllm_config(settings), forward_context.set_forward_context(None, settings, tokens):
            yield

    return layer, context


def _inputs(shape: Layer, tokens: int, skewed: bool) -> list[tuple[Tensor, Tensor]]:
    """Successive calls choose other experts, so that no cache holds them. Some values of x reach a gate's limits."""
    torch.manual_seed(tokens)
    x = 4 * torch.randn((tokens, shape.hidden), device="cuda")
    logits = -torch.empty((16 if tokens < 1024 else 4, tokens, shape.experts), device="cuda").exponential_().log()
    logits[..., : shape.experts // 10] += 2.3 * skewed
    return [(x.bfloat16(), some) for some in (logits.bfloat16() if shape.scoring == "softmax" else logits)]


def _entry(shape: Layer, counts: Sequence[int], skews: Sequence[bool], backend: str) -> Iterator[Any]:
    layer, context = build(shape, backend, max(*counts, _COMPARED_TOKENS))

    def call(x: Tensor, logits: Tensor) -> Tensor:
        with context(len(x)):
            return layer(x, logits)[:, : shape.hidden]

    for tokens in sorted(counts, reverse=True):
        call(*_inputs(shape, tokens, False)[0])
    output = call(*_inputs(shape, _COMPARED_TOKENS, False)[0]).float().cpu().numpy()
    torch.cuda.empty_cache()
    yield "ready"
    times = {}
    for skewed in skews:
        for tokens in counts:
            calls = [functools.partial(call, *inputs) for inputs in _inputs(shape, tokens, skewed)]
            times[skewed, tokens] = timing.graph_microseconds({0: calls}, 5)[0]
            torch.cuda.empty_cache()
    yield times, output


def _print(results: dict[str, dict[str, Any]], counts: Sequence[int], skewed: bool) -> None:
    rows, gains = [], {ours: [] for ours in PEERS}  # type: list[list], dict[str, list[float]]
    for name, of_layer in results.items():
        times = {who: [result[0][skewed, tokens] for tokens in counts] for who, result in of_layer.items() if result}
        outputs = {who: torch.from_numpy(of_layer[who][1]) for who in times}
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
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=f"E,K,H,I[,ACTIVATION]; default: {' '.join(LAYERS)}")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 1024, 8192])
    everyone = [name for ours, peers in PEERS.items() for name in (ours, *peers)]
    parser.add_argument("--contenders", nargs="+", choices=contest.CONTENDERS, default=everyone)
    parser.add_argument("--skew", action="store_true", help="again, with half the choices on a tenth of the experts")
    parser.add_argument("--nvfp4", action="store_true", help=f"by default on {' '.join(NVFP4_LAYERS)}")
    parser.add_argument("--together", type=int, default=1, help="layers that start at once, if memory allows")
    options = parser.parse_args()
    try:
        texts = options.layers or (NVFP4_LAYERS if options.nvfp4 else LAYERS)
        shapes = [(text, _layer(text)._replace(is_nvfp4=options.nvfp4)) for text in texts]
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    if min(*options.tokens, options.together) < 1:
        parser.error("--tokens and --together must be positive")
    contest.require_gpu()
    skews, results = [False, True][: 1 + options.skew], {}  # type: list[bool], dict[str, dict[str, Any]]
    for first in range(0, len(shapes), options.together):
        heat = [(*named, who) for named in shapes[first : first + options.together] for who in options.contenders]
        heat = [run for run in heat if (run[1].activation, run[2]) != ("situ", "triton")]  # It lacks that gate.
        heat = [run for run in heat if not options.nvfp4 or run[2] in ("mxfp4mm", "humming", "marlin")]
        entries = [(who, functools.partial(_entry, shape, options.tokens, skews)) for _, shape, who in heat]
        for (name, _, who), result in zip(heat, contest.run(entries), strict=True):
            results.setdefault(name, {})[who] = result
    print(machine.headline())
    for skewed in skews:
        _print(results, options.tokens, skewed)
    if any(result is None for of_layer in results.values() for result in of_layer.values()):
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
