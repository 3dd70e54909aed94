"""Round a dense model to MXFP4 with llm-compressor's GPTQ, which loses less than rounding to nearest.

llm-compressor needs an older transformers, so give it an environment of its own:

    python -m venv gptq && gptq/bin/pip install llmcompressor
    gptq/bin/python examples/gptq.py FOLDER [--model NAME] [--text FILE] [--tokens COUNT]

`mxfp4mm.from_pretrained(FOLDER)` and `MXFP4MM_VLLM=1 vllm serve FOLDER` then open it.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="like what the model will see; default: of the Python reference")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists")

    text = options.text.read_text("utf-8-sig") if options.text else topics["specialnames"]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens]).split(LENGTH)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in rows]),
        num_calibration_samples=len(rows),
        recipe=GPTQModifier(scheme="MXFP4A16", targets="Linear", ignore=["lm_head"], dampening_frac=0.05),
    )
    model.save_pretrained(options.folder, save_compressed=True)
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
