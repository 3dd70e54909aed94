"""The tuned kernels for the H100 and H200. `submission.py` finds them here."""

from .choice import HOPPER_TABLE, HopperConfig, choose_hopper, hopper_candidates, hopper_estimate
from .direct import HopperDirect
from .persistent import TALLEST, HopperPersistent
from .ptx import hopper as _gluon_for_hopper
from .serving import ServingConfig, choose
from .staged_config import HopperStaged

HAS_GLUON = _gluon_for_hopper is not None

__all__ = [
    "HOPPER_TABLE",
    "TALLEST",
    "HopperConfig",
    "HopperDirect",
    "HopperPersistent",
    "HopperStaged",
    "ServingConfig",
    "choose",
    "choose_hopper",
    "hopper_candidates",
    "hopper_estimate",
]
