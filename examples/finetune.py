"""Fine-tune a small model with LoRA while its weights stay MXFP4. It takes minutes on a CPU.

python examples/finetune.py FOLDER [--model NAME] [--steps COUNT] [--bf16]
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
from perplexity import MODEL, held_out_text, other_text, perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import mxfp4mm

LENGTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one, for the adapter")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--bf16", action="store_true", help="tune the dense model, to compare")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists")

    device, tokenizer = "cuda" if torch.cuda.is_available() else "cpu", AutoTokenizer.from_pretrained(options.model)
    held_out = tokenizer(held_out_text(), return_tensors="pt").input_ids[0, :4096].to(device)
    rows = tokenizer(other_text(), return_tensors="pt", verbose=False).input_ids[0].split(LENGTH)[:-1]

    set_seed(0)
    load = AutoModelForCausalLM.from_pretrained if options.bf16 else mxfp4mm.from_pretrained
    model = load(options.model, dtype=torch.bfloat16, device_map=device)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=16))
    before = perplexity(model, held_out)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch, max_steps=options.steps, per_device_train_batch_size=1, learning_rate=1e-3, save_strategy="no"
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
    model.save_pretrained(options.folder)
    print(f"Perplexity on held-out text: {before:.2f} before, {perplexity(model.eval(), held_out):.2f} after")


if __name__ == "__main__":
    main()
