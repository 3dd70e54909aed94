"""`mxfp4mm inspect`."""

from collections.abc import Sequence

from tabulate import tabulate

from ..bench import offline, resources
from ..bench.cases import Case
from ..submission import native_gfx950

_HEADERS = (
    "M,N,K", "tile", "workgroups", "waves", "instructions", "vector", "MFMA", "memory",
    "VGPRs", "spills", "LDS bytes", "barriers",
)  # fmt: skip


def run(cases: Sequence[Case], show_code: bool) -> int:
    rows = []
    for case in cases:
        config = native_gfx950(*case.shape)
        for launch in offline.compile_launches(offline.GFX950, config, case.shape):
            used, label = resources.gfx950_resources(launch), "reduce"
            if launch.name == "_gfx950_kernel":
                # The grid is padded to whole rounds of the eight XCDs; the extra workgroups exit at once.
                used = used._replace(workgroups=config.workgroups(case.m, case.n))
                label = f"{config.block_m}x{16 * config.strips}"
            rows.append([str(case), label, *used])
            if show_code:
                print(f"; {case}: {launch.name}, {config}", *resources.gfx950_code(launch), "", sep="\n")
    print("Compiled for gfx950, not run. Instructions are one wave's, and a loop's body counts once.\n")
    print(tabulate(rows, _HEADERS, tablefmt="pipe"))
    return 0
