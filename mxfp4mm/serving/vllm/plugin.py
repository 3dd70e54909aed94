"""The entry point that vLLM calls as it starts. Without the switch it changes no layer."""

import functools
import importlib.metadata
import logging
import sys

from ... import __version__
from ..report import Report
from ..settings import read_switch

KNOWN_VERSIONS = ("0.35", "0.36")
SWITCH = "MXFP4MM_VLLM"
logger = logging.getLogger("vllm.plugins.mxfp4mm")  # vLLM shows only the loggers below its own.


def new_report(local_ranks: int = 1) -> Report:
    return Report(read_switch(SWITCH), "vLLM", logger, local_ranks)


@functools.cache
def announce() -> None:
    logger.info("mxfp4mm %s is on, in vLLM %s", __version__, importlib.metadata.version("vllm"))


def register() -> None:
    report = new_report()
    report.warn_of_idle_bits()
    if "vllm" not in sys.modules:
        return
    version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in KNOWN_VERSIONS:
        if report.switch.is_on:
            report.took_nothing(f"it knows vLLM {' and '.join(KNOWN_VERSIONS)}, and this is {version}")
        return
    from .own_format import register_own_format

    register_own_format()
    if report.switch.is_on:
        from vllm.envs import environment_variables

        from .configs import register_configs

        # vLLM keeps compiled graphs apart by these, and passes them on to its workers.
        environment_variables[SWITCH] = lambda: f"{__version__} {read_switch(SWITCH).is_forced}"
        environment_variables[report.switch.bits_name] = lambda: read_switch(SWITCH).bits
        register_configs()
        if logger.isEnabledFor(logging.INFO):  # `vllm serve` sets its log up later, and the first model then says it.
            announce()
