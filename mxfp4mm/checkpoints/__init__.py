"""Loading a transformers model from a checkpoint. transformers is imported only when that is asked for."""

import os
from collections.abc import Iterable
from typing import Any

from ..kernels.problem import require_activation_bits


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    activation_bits: int | None = None,
    skip: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """A transformers model with MXFP4 weights, from an MXFP4 checkpoint or a dense one.

    `activation_bits` overrides the checkpoint's; a dense one gets 16. `skip` is as in `convert`, for a
    dense checkpoint. `options` go to transformers' own `from_pretrained`.
    """
    if activation_bits is not None:
        require_activation_bits(activation_bits)
    try:
        from . import loading
    except ImportError as error:
        raise ImportError(f"from_pretrained needs transformers 5.27 or newer, and accelerate ({error})") from error
    return loading.load(
        os.fspath(name_or_folder), activation_bits, [skip] if isinstance(skip, str) else list(skip), options
    )
