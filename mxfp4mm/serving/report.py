"""What an engine's log says of the layers that we took and left, and of their warming up."""

import collections
import logging
from collections.abc import Hashable

import torch

from .settings import Switch
from .warmup import Trials, warm_up


def short_name(prefix: str) -> str:
    return prefix.rpartition(".")[2]


class Report:
    def __init__(self, switch: Switch, engine: str, logger: logging.Logger, local_ranks: int = 1) -> None:
        self.switch, self.engine, self.logger, self.local_ranks = switch, engine, logger, local_ranks
        self.taken: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.left: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.why_idle = f"the model has no layer in MXFP4 or NVFP4; unset {switch.name}"

    def warn(self, message: str) -> None:
        if self.switch.is_strict:
            raise RuntimeError(f"mxfp4mm {message}. It starts all the same without `strict` in {self.switch.name}")
        self.logger.warning("mxfp4mm %s", message)

    def warn_of_idle_bits(self) -> None:
        if self.switch.bits and not self.switch.is_on:
            self.logger.warning("mxfp4mm is off, so %s does nothing; set %s=1", self.switch.bits_name, self.switch.name)

    def took_nothing(self, reason: str) -> None:
        self.warn(f"took nothing, since {reason}")

    def take(self, name: str, weight_format: str, displaced: str, displaced_bits: int) -> int:
        """Count a layer as ours, and give the bits of its activations."""
        bits = 16 if weight_format == "nvfp4" else self.switch.bits or displaced_bits
        note = (
            " and NVFP4's activation scales unused" if weight_format == "nvfp4" else " in large batches" * (bits == 8)
        )
        self.taken[f"with {bits}-bit activations{note}, in place of {displaced}"][name] += 1
        return bits

    def write(self) -> None:
        """Once the model is whole."""

        def named(names: collections.Counter[str]) -> str:
            return ", ".join(f"{name} ({count})" for name, count in names.items())

        if self.taken:
            self.logger.info("mxfp4mm took %s", "; ".join(f"{named(names)} {how}" for how, names in self.taken.items()))
        if self.left:
            clauses = (f"{named(names)} to {self.engine}, since {why}" for why, names in self.left.items())
            self.warn(f"{'' if self.taken else 'took nothing, and '}left {'; '.join(clauses)}")
        elif not self.taken and self.why_idle:
            self.took_nothing(self.why_idle)

    def warm_up(self, name: str, device: torch.device, trials: Trials, longest: Hashable) -> None:
        warming = warm_up(device, trials, longest, self.local_ranks)
        if warming and warming.fault:
            self.warn(f"falls back to its slower portable kernels, since {warming.fault}; please report this")
        elif warming:
            message = "mxfp4mm compiled %d plans for %s in %.1f s, and checked them in %.2f s"
            self.logger.info(message, warming.plans, name, warming.compile_seconds, warming.check_seconds)
