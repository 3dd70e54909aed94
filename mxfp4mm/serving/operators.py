"""Operators that torch.compile does not look into, so that each call can choose its kernel."""

from collections.abc import Callable
from typing import Any

import torch


def opaque_operator(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """For inference alone. `custom_op` would cost the host more than a launch does."""
    qualified = f"mxfp4mm::{name}"
    torch.library.define(qualified, torch.library.infer_schema(run, mutates_args=()))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.mxfp4mm, name).default
