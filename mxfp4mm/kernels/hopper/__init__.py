"""The tuned kernels for the H100 and H200. `submission.py` finds them here."""

from .common.ptx import hopper as _gluon_for_hopper
from .direct import HopperDirect, HopperDirectExperts
from .grouped import HopperGrouped
from .heuristics.candidates import HopperConfig, ServingConfig
from .heuristics.chooser import HOPPER_TABLE, choose, choose_hopper, hopper_candidates, hopper_estimate, ranked
from .heuristics.experts import choose_experts
from .persistent import HopperPersistent
from .staged import HopperStaged

HAS_GLUON = _gluon_for_hopper is not None

__all__ = [
    "HOPPER_TABLE",
    "HopperConfig",
    "HopperDirect",
    "HopperDirectExperts",
    "HopperGrouped",
    "HopperPersistent",
    "HopperStaged",
    "ServingConfig",
    "choose",
    "choose_experts",
    "choose_hopper",
    "hopper_candidates",
    "hopper_estimate",
    "ranked",
]
