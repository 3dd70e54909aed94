"""Chat with a small model whose weights are MXFP4.

python examples/generate.py [--model NAME] [--activation-bits BITS] [--tokens COUNT] [PROMPT]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import mxfp4mm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--activation-bits", type=int, choices=(4, 8, 16), default=16)
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    mxfp4mm.convert(model, activation_bits=options.activation_bits)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    printer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(device), max_new_tokens=options.tokens, do_sample=False, streamer=printer)


if __name__ == "__main__":
    main()
