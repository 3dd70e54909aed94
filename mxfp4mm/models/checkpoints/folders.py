"""Which files of a folder belong to a saved model, told by their names."""

import re
from pathlib import Path

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
# Weights in any tool's form. None is copied from a source.
ANY_WEIGHTS = (
    "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.onnx", "*.onnx_data",
    "*.tflite", "*.nemo", "*.mlmodel", "*.safetensors.index*.json", "*.bin.index*.json",
)  # fmt: skip
_MODEL = re.compile(
    r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|(generation_|hf_quant_|quantize_|quantization_)?config\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|(video_)?(pre)?processor_config)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_CODE = re.compile(r"(modeling|configuration|tokenization|(image_|video_)?processing)_\w+\.py")


def is_of_the_model(name: str) -> bool:
    """Its weights, or a description of them."""
    return bool(_MODEL.fullmatch(name))


def is_of_the_tokenizer(name: str) -> bool:
    """With its chat templates and processors."""
    return bool(_TOKENIZER.fullmatch(name))


def is_replaceable(name: str) -> bool:
    """Whether readers go by this file, so that a new save needs its own."""
    return is_of_the_model(name) or is_of_the_tokenizer(name) or bool(_CODE.fullmatch(name))


def files_that_readers_open(folder: Path) -> list[str]:
    paths = (*folder.glob("*"), *folder.glob("additional_chat_templates/*"))
    names = (str(path.relative_to(folder)) for path in paths if not path.is_dir())
    return sorted(name for name in names if is_of_the_model(name) or is_of_the_tokenizer(name))
