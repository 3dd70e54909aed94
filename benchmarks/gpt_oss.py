"""gpt-oss-20b's shapes with random weights: the memory that loading takes, and tokens a second in a CUDA graph.

Needs a GPU of 48 GB for the bf16 baseline, and 14 GB of temporary disk.
"""

import argparse
import gc
import inspect
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contest
import random_models
import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, GptOssConfig, StaticCache

import mxfp4mm
from mxfp4mm.bench import machine, timing

BATCHES = (1, 16)
PROMPT_TOKENS, CACHE_TOKENS = 64, 128
BF16_EXPERTS = ("grouped_mm", "batched_mm")  # transformers' two that a graph can capture


def decode_step(model: Any, batch: int) -> Callable[[], None]:
    """One greedy token for each sequence, after a prompt. Each call feeds on the one before."""
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version
    cache = {argument: StaticCache(model.config, max_cache_len=CACHE_TOKENS)}
    prompt = torch.randint(0, model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    for piece in prompt.split(max(32 // batch, 1), 1):  # batched_mm copies an expert for every token.
        tokens = model(piece, **cache, logits_to_keep=1).logits.argmax(2)

    def step() -> None:
        tokens.copy_(model(tokens, **cache).logits.argmax(2))

    return step


def tokens_a_second(model: Any) -> list[float]:
    steps = (timing.graph_microseconds({"step": [decode_step(model, batch)]}, 10)["step"] for batch in BATCHES)
    return [batch / step * 1e6 for batch, step in zip(BATCHES, steps, strict=True)]


def _gigabytes() -> tuple[float, float]:
    return torch.cuda.memory_allocated() / 1e9, torch.cuda.max_memory_allocated() / 1e9


def measure_ours(config: GptOssConfig, quantization: dict) -> list:
    with tempfile.TemporaryDirectory() as folder:
        random_models.write_checkpoint(config, quantization, Path(folder), "cuda")
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = mxfp4mm.from_pretrained(folder, device_map="cuda", use_kernels=False)  # The baseline has none.
        memory, seconds = _gigabytes(), time.perf_counter() - start
    generated = model.generate(torch.tensor([[1, 2, 3]], device="cuda"), max_new_tokens=8, do_sample=False)
    print(f"Loaded in {seconds:.0f} s, and generated the tokens {generated[0, 3:].tolist()}")
    return ["MXFP4 experts", *memory, *tokens_a_second(model)]


def measure_bf16(config: GptOssConfig) -> list[list]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()  # as in the checkpoint, so that routing varies as much
    rows, memory = [], _gigabytes()[0]
    for experts in BF16_EXPERTS:
        model.set_experts_implementation(experts)
        rows.append([f"bf16, {experts}", memory, None, *tokens_a_second(model)])
    return rows


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    contest.require_gpu()
    config, quantization = random_models.MODELS["gpt-oss-20b"]()
    rows = [measure_ours(config, quantization)]
    gc.collect()
    rows += measure_bf16(config)
    print(f"{machine.headline()}; random weights\n")
    heads = ["", "GB", "GB at the load's peak", *(f"tokens/s, batch {batch}" for batch in BATCHES)]
    print(tabulate(rows, heads, tablefmt="pipe", floatfmt=".1f", missingval="-"))


if __name__ == "__main__":
    main()
