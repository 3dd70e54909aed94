"""What MXFP4 and NVFP4 cost a small language model: memory and perplexity, dense and quantised. It may be a mixture.

python examples/perplexity.py [--model NAME] [--text FILE] [--tokens COUNT]
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mxfp4mm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
HELD_OUT = ("execmodel", "objects", "try")
_QUOTING_THEM = ("naming", "exceptions", "dynamic-features", "compound")


def mebibytes(model: nn.Module) -> float:
    """Tied weights count once."""
    return sum(tensor.numel() * tensor.itemsize for tensor in (*model.parameters(), *model.buffers())) / 2**20


@torch.inference_mode()
def perplexity(model: nn.Module, tokens: Tensor) -> float:
    windows = [window for window in tokens.split(WINDOW) if len(window) > 1]
    loss = sum(model(window[None], labels=window[None]).loss.item() * (len(window) - 1) for window in windows)
    return math.exp(loss / sum(len(window) - 1 for window in windows))


def held_out_text() -> str:
    """Parts of the Python language reference, which ships with Python."""
    return "".join(topics[name] for name in HELD_OUT)


def other_text() -> str:
    return "".join(text for name, text in sorted(topics.items()) if name not in (*HELD_OUT, *_QUOTING_THEM))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="default: the Python language reference, which ships with Python")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")

    text = options.text.read_text("utf-8-sig") if options.text else held_out_text()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, : options.tokens].to(device)
    if len(tokens) < 2 or options.tokens < 2:
        sys.exit("perplexity needs at least two tokens")

    def report(label: str, model: nn.Module) -> None:
        print(f"{label:36}{mebibytes(model):8.1f}{perplexity(model, tokens):12.2f}", flush=True)

    print(f"{options.model} on {device}, {len(tokens)} tokens\n{'':36}{'MiB':>8}{'perplexity':>12}")
    load = functools.partial(mxfp4mm.from_pretrained, options.model, device_map=device)
    if hasattr(AutoConfig.from_pretrained(options.model), "quantization_config"):
        report("as stored", load())
        return
    report("bf16", AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device))
    is_mixture = any(isinstance(module, mxfp4mm.Experts) for module in load().modules())
    for what in ("experts", "weights") if is_mixture else ("weights",):
        for bits in (16, 8, 4):
            report(f"MXFP4 {what}, {bits}-bit activations", load(activation_bits=bits, experts_only=what == "experts"))
        report(f"NVFP4 {what}, 16-bit activations", load(weight_format="nvfp4", experts_only=what == "experts"))


if __name__ == "__main__":
    main()
