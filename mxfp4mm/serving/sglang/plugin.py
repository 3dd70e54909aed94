"""The entry point that SGLang calls as it starts. Without the switch it changes nothing."""

import importlib.metadata
import logging

from ..report import Report
from ..settings import read_switch

KNOWN_VERSION = "1.0"
SWITCH = "MXFP4MM_SGLANG"
logger = logging.getLogger("mxfp4mm")


def new_report(local_ranks: int = 1) -> Report:
    return Report(read_switch(SWITCH), "SGLang", logger, local_ranks)


def _register() -> None:
    report = new_report()
    report.warn_of_idle_bits()
    if not report.switch.is_on:
        return
    version = importlib.metadata.version("sglang")
    if not version.startswith(f"{KNOWN_VERSION}."):
        report.took_nothing(f"it knows SGLang {KNOWN_VERSION}, and this is {version}")
        return
    from .configs import register_configs

    register_configs()


def register() -> None:
    try:
        _register()
    except Exception as error:  # SGLang would log it, and start without us.
        raise SystemExit(f"{SWITCH}: {error}") from error
