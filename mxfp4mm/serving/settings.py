"""An engine's switch, as the environment sets it."""

import os
from typing import NamedTuple

_WORDS = ("1", "strict", "force")


class Switch(NamedTuple):
    name: str
    is_on: bool
    is_strict: bool  # What would be a warning stops the start.
    is_forced: bool  # on a device without tuned kernels too
    bits: int | None

    @property
    def bits_name(self) -> str:
        return bits_variable(self.name)


def bits_variable(switch_name: str) -> str:
    return f"{switch_name}_ACTIVATION_BITS"


def read_switch(name: str) -> Switch:
    text, bits = os.environ.get(name, ""), os.environ.get(bits_variable(name), "")
    words = [] if text in ("", "0") else text.split(",")
    if not set(words) <= set(_WORDS):
        raise ValueError(f"{name} must be 0, 1, strict, force or strict,force, got {text!r}")
    if bits not in ("", "16", "8", "4"):
        raise ValueError(f"{bits_variable(name)} must be 16, 8 or 4, got {bits!r}")
    return Switch(name, bool(words), "strict" in words, "force" in words, int(bits) if bits else None)
