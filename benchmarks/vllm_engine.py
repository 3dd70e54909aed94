"""Tokens a second in the whole vLLM engine, on our kernels and on vLLM's, and how far their results lie apart."""

import argparse
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import contest
import random_models
import torch
import triton
from tabulate import tabulate

from mxfp4mm.bench import machine

BATCHES = (1, 8, 32, 128)
PREFILL = (8, 1024)  # prompts, and their length
_CACHED_TOKENS = 128 * max(BATCHES)  # A prompt and its 101 new tokens fill whole pages.
_ODD_LENGTHS = (3, 20, 50, 150, 300, 700, 1500, 3000)


class Result(NamedTuple):
    speeds: list[float]  # tokens a second, for each batch and then in prefill
    busy_speeds: list[float]  # the same, in the time in which a kernel ran
    start_seconds: float
    weight_bytes: int
    late_kernels: list[str]  # that Triton loaded after the start
    stall_seconds: float
    log_probabilities: list[float]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _busy_seconds(work: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    spans = sorted((e.start_ns(), e.end_ns()) for e in events if e.device_type() == torch.autograd.DeviceType.CUDA)
    busy = reached = 0
    for start, end in spans:  # They overlap.
        busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
    return busy / 1e9


def _entry(model: str, options: dict, backend: str) -> Iterator[Any]:
    began = time.perf_counter()
    import vllm
    from vllm.transformers_utils.config import get_config

    kind = get_config(model, False).model_type
    engine = vllm.LLM(
        model,
        **{
            "skip_tokenizer_init": True,
            "max_model_len": 4096,
            "max_num_seqs": max(BATCHES),
            "max_num_batched_tokens": 8192,
            "enable_prefix_caching": False,
            "gpu_memory_utilization": 0.01,  # The engines share the card, so each is told the size of its cache.
            "kv_cache_memory_bytes": 3 << 30,
            "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
            "moe_backend": "triton_unfused" if backend == "triton" and kind != "gpt_oss" else backend,
            "linear_backend": "auto" if backend == "triton" or kind == "gpt_oss" else backend,
        }
        | options,
    )
    start_seconds, late_kernels = time.perf_counter() - began, []
    if (room := engine.llm_engine.vllm_config.cache_config.kv_cache_size_tokens) < _CACHED_TOKENS:
        # vLLM would run the largest batch in parts, and say nothing.
        raise ValueError(f"the cache holds {room} tokens, not {_CACHED_TOKENS}: raise kv_cache_memory_bytes")
    triton.knobs.runtime.kernel_load_end_hook.add(lambda _, __, name, *___: late_kernels.append(name))
    vocabulary = engine.llm_engine.model_config.get_vocab_size()

    def generation(batch: int, length: int, new: int, **sampling: Any) -> Callable[[], Any]:
        rows = torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(length)).tolist()
        settings = vllm.SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **sampling)
        return functools.partial(engine.generate, [{"prompt_token_ids": row} for row in rows], settings, use_tqdm=False)

    def speeds(clock: Callable[[Callable], float], steps: int) -> list[float]:
        decoding = (clock(generation(batch, 16, 1 + steps)) - clock(generation(batch, 16, 1)) for batch in BATCHES)
        rates = [batch * steps / seconds for batch, seconds in zip(BATCHES, decoding, strict=True)]
        return [*rates, PREFILL[0] * PREFILL[1] / clock(generation(*PREFILL, 1))]

    stall = sum(_seconds(work) - _seconds(work) for work in (generation(1, length, 1) for length in _ODD_LENGTHS))
    speeds(_seconds, 3)
    served = list(late_kernels)
    # Short prompts go through the graphs that decoding uses.
    scored = (generation(1, length, 1, prompt_logprobs=0)()[0] for length in (*range(2, 9), 32, 128, 1000))
    scores = [next(iter(row.values())).logprob for output in scored for row in output.prompt_logprobs[1:]]
    weight_bytes = engine.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0]
    yield "ready"
    fastest = speeds(lambda work: min(_seconds(work) for _ in range(3)), 100)
    yield tuple(Result(fastest, speeds(_busy_seconds, 20), start_seconds, weight_bytes, served, stall, scores))


def _print(results: dict[str, Result]) -> None:
    def table(title: str, heads: list[str], row: Callable[[Result], list], style: str) -> None:
        rows = [[name, *row(result)] for name, result in results.items()]
        print(f"\n{title}\n\n{tabulate(rows, ['', *heads], 'pipe', style)}")

    def distances(one: Result) -> list[float]:
        pairs = (zip(one.log_probabilities, other.log_probabilities, strict=True) for other in results.values())
        return [statistics.fmean(abs(x - y) for x, y in pair) for pair in pairs]

    phases = [*(f"Batch {batch}" for batch in BATCHES), "Prefill"]
    table("Tokens a second", phases, lambda result: result.speeds, ",.0f")
    table("Tokens for each second in which the GPU is busy", phases, lambda result: result.busy_speeds, ",.0f")
    table(
        "Starting",
        ["Seconds", "Weights, GB", "Later stalls, s", "Triton kernels loaded later"],
        lambda r: [r.start_seconds, r.weight_bytes / 1e9, r.stall_seconds, " ".join(sorted(set(r.late_kernels)))],
        ".2f",
    )
    table("Mean distance between the log-probabilities of random prompts", list(results), distances, ".4f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a name or a folder; {', '.join(random_models.MODELS)} get random weights")
    parser.add_argument(
        "--contenders", nargs="+", choices=contest.CONTENDERS, default=["mxfp4mm", "default", "humming"]
    )
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="arguments for vllm.LLM")
    options = parser.parse_args()
    contest.require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        is_random = options.model in random_models.MODELS
        if is_random:
            random_models.write_checkpoint(*random_models.MODELS[options.model](), Path(folder), "cuda")
            torch.cuda.empty_cache()
        entry = functools.partial(_entry, folder if is_random else options.model, options.options)
        results = contest.run([(name, entry) for name in options.contenders])
    print(f"{machine.headline()}; {options.model}{', random weights' * is_random}")
    _print({name: Result(*result) for name, result in zip(options.contenders, results, strict=True) if result})
    if None in results:
        parser.exit(1, "A contender failed; its error is above.\n")


if __name__ == "__main__":
    main()
