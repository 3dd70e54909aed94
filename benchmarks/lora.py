"""One LoRA step on gpt-oss-20b's shapes with random weights: its time and peak memory, in bf16 and in MXFP4.

Needs a GPU of 64 GB for the bf16 baseline.
"""

import argparse
import statistics
import time
from typing import Any

import contest
import peft
import random_models
import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM

import mxfp4mm
from mxfp4mm.bench import machine

WARM_STEPS, TIMED_STEPS = 2, 5


def measure(base: Any, tokens: torch.Tensor) -> list[float]:
    """A step's seconds, the peak in GB, and the first and last loss. `base` is left as it was."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    torch.cuda.reset_peak_memory_stats()
    seconds, losses = [], []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    model.unload()
    return [statistics.median(seconds[WARM_STEPS:]), torch.cuda.max_memory_allocated() / 1e9, losses[0], losses[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    contest.require_gpu()
    config = random_models.MODELS["gpt-oss-20b"]()[0]
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    model.get_input_embeddings().weight.data.normal_()  # or all tokens would choose the same experts
    model.gradient_checkpointing_enable()
    tokens = torch.randint(config.vocab_size, (1, options.tokens), device="cuda")
    rows = [["bf16", *measure(model, tokens)]]
    rows += [["MXFP4 experts", *measure(mxfp4mm.convert(model, experts_only=True), tokens)]]
    print(f"{machine.headline()}; random weights, {options.tokens} tokens\n")
    print(tabulate(rows, ["", "Seconds a step", "Peak, GB", "First loss", "Last loss"], "pipe", ".3f"))


if __name__ == "__main__":
    main()
