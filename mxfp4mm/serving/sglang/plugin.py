"""The entry point that SGLang calls as it starts. Without the switch it changes nothing."""

import importlib.metadata
import logging

from ..report import Report
from ..settings import read_switch

KNOWN_VERSION = "1.0"
SWITCH = "MXFP4MM_SGLANG"
logger = logging.getLogger("mxfp4mm")


def new_report() -> Report:
    return Report(read_switch(SWITCH), "SGLang", logger)


def _register() -> None:
    switch = read_switch(SWITCH)
    if switch.bits and not switch.is_on:
        logger.warning("mxfp4mm is off, so %s does nothing; set %s=1", switch.bits_name, SWITCH)
    if not switch.is_on:
        return
    version = importlib.metadata.version("sglang")
    if not version.startswith(f"{KNOWN_VERSION}."):
        new_report().took_nothing(f"it knows SGLang {KNOWN_VERSION}, and this is {version}")
        return
    from .configs import register_configs

    register_configs()


def register() -> None:
    try:
        _register()
    except Exception as error:  # SGLang would log it, and start without us.
        raise SystemExit(f"{SWITCH}: {error}") from error
