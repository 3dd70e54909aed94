"""A multiply's parameters in SGLang. Some of its ways to update weights tell a method neither before nor after."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from ...kernels.common.repacking import Layout
from ...schemes import Naming
from .. import nvfp4
from ..packing import pack_weights, unpack_weights

_SCALE_TYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
_updating = threading.Lock()  # Some models load from many threads.


def _wrap_loader(parameter: Any, wrapper: Callable[..., None], place: int) -> None:
    name = "weight_loader" if "weight_loader" in vars(parameter) else "_weight_loader"
    vars(parameter)[name] = functools.partial(wrapper, place, parameter.weight_loader)


class Held:
    """They are row-major until the first load has ended, and then packed, at addresses that a graph may keep.

    A later load sees a row-major copy of what it writes, which is packed into its old place at once. Some models
    put a loader of their own around ours, and copy by themselves: so each copy has the checkpoint's type.
    """

    def __init__(
        self,
        layer: Any,
        prefix: str,
        stem: str,
        naming: Naming,
        widths: list[int],
        layout: Layout,
        scales: str = "weight_scale",
    ) -> None:
        self.layer, self.prefix, self.stem, self.naming, self.widths = layer, prefix, stem, naming, widths
        self.layout = layout
        self.codes, self.scales = getattr(layer, stem + naming.codes), getattr(layer, stem + scales)
        self.types = torch.uint8, torch.float8_e4m3fn if naming.tensor_scale else torch.uint8
        self.is_dummy = get_server_args().load_format == "dummy"  # That would draw negative scales, but no bytes.
        self.scales.data = self.scales.data.view(torch.uint8 if self.is_dummy else self.types[1])
        self.shapes, self.is_packed, self.unseen = (self.codes.shape, self.scales.shape), False, {0, 1}
        for place, parameter in enumerate((self.codes, self.scales)):
            _wrap_loader(parameter, self._load, place)

    def _packed(self, codes: Tensor, scales: Tensor, experts: slice) -> tuple[Tensor, Tensor]:
        parts = [codes, scales]
        if self.naming.tensor_scale:
            parts.append(nvfp4.row_scales(self.layer, self.prefix, self.stem, self.naming, self.widths)[experts])
        return pack_weights(self.layout, *parts)

    def pack(self) -> None:
        if self.is_packed:
            return
        parts = self.codes.data, self.scales.data.view(torch.uint8)
        if not self.is_dummy and not all(parts[place].any() for place in self.unseen):
            raise ValueError(f"{self.prefix}: SGLang loaded no {self.stem}{self.naming.codes}, or no scales")
        self.codes.data, self.scales.data = self._packed(*parts, slice(None))
        self.is_packed = True
        tensor_scales = [getattr(self.layer, self.stem + name)] if (name := self.naming.tensor_scale) else []
        for place, parameter in enumerate([self.codes, self.scales, *tensor_scales]):
            _wrap_loader(parameter, self._update, place)

    def _load(self, place: int, load: Callable, parameter: Any, loaded: Tensor, *rest: Any, **options: Any) -> None:
        self.unseen.discard(place)
        if place == 1 and loaded.itemsize > 1:
            loaded = loaded.to(_SCALE_TYPES[self.naming.weight_format])
        if loaded.itemsize > 1:
            raise ValueError(f"{self.stem}{self.naming.codes} must come as 4-bit codes, got {loaded.dtype}")
        load(parameter, loaded.view(parameter.dtype), *rest, **options)

    def _update(self, place: int, load: Callable, parameter: Any, loaded: Tensor, *rest: Any, **options: Any) -> None:
        experts = slice(None)
        if (expert := options.get("expert_id", rest[2] if rest[2:] else None)) is not None:
            if (local := next(self.layer._weight_loader_expert_ids(parameter, expert), None)) is None:
                return
            experts = slice(local, local + 1)
        with _updating:
            packed, kept = (self.codes.data[experts], self.scales.data[experts]), parameter.data
            n, half_k = self.shapes[0][-2:]
            rows = unpack_weights(self.layout, *packed, n, 2 * half_k)
            try:
                parameter.data = rows[place].view(self.types[place]).expand(self.shapes[place]) if place < 2 else kept
                load(parameter, loaded, *rest, **options)
            finally:
                parameter.data = kept
            for old, new in zip(packed, self._packed(rows[0], rows[1], experts), strict=True):
                old.copy_(new)
