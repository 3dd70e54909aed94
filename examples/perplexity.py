"""What MXFP4 costs a small language model: memory and perplexity, before and after `convert`.

python examples/perplexity.py [--model NAME] [--text FILE] [--tokens COUNT]
"""

import argparse
import copy
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxfp4mm

WINDOW = 512


def mebibytes(model: nn.Module) -> float:
    """Tied weights count once."""
    return sum(tensor.numel() * tensor.itemsize for tensor in (*model.parameters(), *model.buffers())) / 2**20


@torch.inference_mode()
def perplexity(model: nn.Module, tokens: Tensor) -> float:
    windows = [window for window in tokens.split(WINDOW) if len(window) > 1]
    loss = sum(model(window[None], labels=window[None]).loss.item() * (len(window) - 1) for window in windows)
    return math.exp(loss / sum(len(window) - 1 for window in windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="default: the Python language reference, which ships with Python")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    text = (
        options.text.read_text("utf-8-sig") if options.text else topics["execmodel"] + topics["objects"] + topics["try"]
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = (
        AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt")
        .input_ids[0, : options.tokens]
        .to(device)
    )
    if len(tokens) < 2 or options.tokens < 2:
        sys.exit("perplexity needs at least two tokens")
    model: nn.Module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)

    def report(label: str, variant: nn.Module) -> None:
        print(f"{label:36}{mebibytes(variant):8.1f}{perplexity(variant, tokens):12.2f}", flush=True)

    print(f"{options.model} on {device}, {len(tokens)} tokens\n{'':36}{'MiB':>8}{'perplexity':>12}")
    report("bf16", model)
    for bits in (16, 8, 4):
        # The output layer shares the embedding's weights, so converting it would add memory.
        converted = mxfp4mm.convert(copy.deepcopy(model), skip="lm_head", activation_bits=bits)
        report(f"MXFP4 weights, {bits}-bit activations", converted)


if __name__ == "__main__":
    main()
