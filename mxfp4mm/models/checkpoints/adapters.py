"""Opening peft's adapter on top of its base model."""

from collections.abc import Callable
from typing import Any

from . import files, folders

_PEFTS_OPTIONS = ("adapter_name", "is_trainable")


def _vocabulary_of(name: str, hub: dict[str, Any], model: Any, peft: Any) -> int:
    """The embedding's rows in training. peft saves a resized embedding; otherwise a longer tokenizer tells."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    tensors = peft.load_peft_weights(name, "cpu", **hub)
    for key, tensor in tensors.items():
        if key.replace(".base_layer", "").endswith(f".{path}.weight"):
            return len(tensor)
    if files.find(name, "tokenizer_config.json", hub):
        from transformers import AutoTokenizer

        return max(len(AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)), len(embedding.weight))
    return len(embedding.weight)


def open_adapter(name: str, hub: dict[str, Any], options: dict[str, Any], open_base: Callable[[str, dict], Any]) -> Any:
    """peft's own `options` are taken out before the base is opened."""
    try:
        import peft
    except ImportError:
        raise ImportError(f"{name} holds an adapter, which needs peft: pip install peft") from None
    its_options = {key: options.pop(key) for key in _PEFTS_OPTIONS if key in options}
    base, base_hub = name, hub
    if not files.find(name, folders.CONFIG, hub):
        config = peft.PeftConfig.from_pretrained(name, **hub)
        base, base_hub = config.base_model_name_or_path, hub | {"revision": config.revision, "subfolder": ""}
        if not base:
            raise ValueError(f"{name} holds an adapter that does not name its base model")
    model = open_base(base, base_hub)
    if hasattr(model.config.get_text_config(), "vocab_size"):
        rows = _vocabulary_of(name, hub, model, peft)
        if rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows)
    return peft.PeftModel.from_pretrained(model, name, **its_options, **hub)
