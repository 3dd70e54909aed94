"""What an engine's log says of the layers that we took and left."""

import collections
import logging

from .settings import Switch
from .warmup import Warming


class Report:
    def __init__(self, switch: Switch, engine: str, logger: logging.Logger) -> None:
        self.switch, self.engine, self.logger = switch, engine, logger
        self.taken: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.left: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def warn(self, message: str) -> None:
        if self.switch.is_strict:
            raise RuntimeError(f"mxfp4mm {message}. It starts all the same without `strict` in {self.switch.name}")
        self.logger.warning("mxfp4mm %s", message)

    def warn_of_idle_bits(self) -> None:
        if self.switch.bits and not self.switch.is_on:
            self.logger.warning("mxfp4mm is off, so %s does nothing; set %s=1", self.switch.bits_name, self.switch.name)

    def took_nothing(self, reason: str) -> None:
        self.warn(f"took nothing, since {reason}")

    def write(self) -> None:
        """Once the model is whole."""

        def named(names: collections.Counter[str]) -> str:
            return ", ".join(f"{name} ({count})" for name, count in names.items())

        if self.taken:
            self.logger.info("mxfp4mm took %s", "; ".join(f"{named(names)} {how}" for how, names in self.taken.items()))
        if self.left:
            clauses = (f"{named(names)} to {self.engine}, since {why}" for why, names in self.left.items())
            self.warn(f"{'' if self.taken else 'took nothing, and '}left {'; '.join(clauses)}")
        elif not self.taken:
            self.took_nothing(f"the model has no layer in MXFP4 or NVFP4; unset {self.switch.name}")

    def warmed(self, name: str, warming: Warming | None) -> None:
        if warming and warming.fault:
            self.warn(f"falls back to its slower portable kernels, since {warming.fault}; please report this")
        elif warming:
            self.logger.info(
                "mxfp4mm compiled %d plans for %s in %.1f s, and checked them in %.2f s",
                warming.plans,
                name,
                *warming[1:3],
            )
