"""The largest sizes that a config may give. They are checked before transformers builds anything from it."""

import json
import re
from pathlib import Path
from typing import Any

# The first pattern that fits a key gives the range of its value.
_RANGES = (
    (r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?", range(-1, 2**12 + 1)),
    (r"(\w+_)?(num|n)_(\w+_)?experts", range(-1, 2**16 + 1)),
    (r"vocab_size", range(1, 2**22 + 1)),
    (r"hidden_size|intermediate_size|d_model|n_embd", range(0, 2**20 + 1)),
    (r"(\w+_)?(hidden_size|intermediate_size|dim|rank|heads?|d_ff|d_kv|n_inner)", range(-1, 2**20 + 1)),
    (r"max_position_embeddings|n_positions", range(-1, 2**30 + 1)),
)
_LARGEST_CONFIG = 64 << 20


def require_sizes(where: str, config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            require_sizes(where, value)
        elif type(value) is int:
            allowed = next((allowed for pattern, allowed in _RANGES if re.fullmatch(pattern, key)), None)
            if allowed and value not in allowed:
                raise ValueError(f"{where}: {key} must be from {max(allowed[0], 0)} to {allowed[-1]:,}, got {value:,}")


def require_sane_config(file: Path) -> None:
    if file.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{file} is over {_LARGEST_CONFIG >> 20} MiB, so it is no config")
    try:
        config = json.loads(file.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON, and starts with {file.read_bytes()[:60]!r}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{file} must hold a JSON object, not a {type(config).__name__}")
    require_sizes(str(file), config)
