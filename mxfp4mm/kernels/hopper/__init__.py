"""The tuned kernels for the H100 and H200. `submission.py` finds them here."""

from ..common.base import Plan
from ..common.problem import Problem
from .common.octaves import samples_of_octave
from .common.ptx import hopper as _gluon_for_hopper
from .direct import HopperDirect
from .fused import HopperFused
from .grouped import HopperGrouped
from .heuristics.candidates import HopperConfig
from .heuristics.chooser import HOPPER_TABLE, choose, ranked
from .heuristics.dense import MOST_DENSE_ROWS, choose_dense
from .heuristics.experts import choose_experts, suits_skinny
from .norm import WIDEST_NORM, norm_launcher
from .persistent import HopperPersistent
from .skinny import HopperSkinny, HopperSkinnyCombine, HopperSkinnyExperts
from .staged import HopperStaged

HAS_GLUON = _gluon_for_hopper is not None

__all__ = [
    "HOPPER_TABLE",
    "MOST_DENSE_ROWS",
    "WIDEST_NORM",
    "HopperConfig",
    "HopperDirect",
    "HopperFused",
    "HopperGrouped",
    "HopperPersistent",
    "HopperSkinny",
    "HopperSkinnyCombine",
    "HopperSkinnyExperts",
    "HopperStaged",
    "choose",
    "choose_dense",
    "choose_experts",
    "norm_launcher",
    "ranked",
    "samples_of_octave",
    "suits_skinny",
]


def submission_plan(m: int, n: int, k: int) -> Plan:
    problem = Problem(m, n, k, n)
    return choose(problem, alone=True).plan(problem)
