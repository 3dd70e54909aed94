"""What a compiled kernel uses, read from the compiler's output."""

import math
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

from .offline import Launch


class Gfx950Resources(NamedTuple):
    """Instructions are counted as they stand in the code: a loop's body counts once."""

    workgroups: int
    waves: int
    instructions: int
    vector: int
    mfma: int
    memory: int
    vgprs: int
    spills: int
    lds_bytes: int
    barriers: int


def gfx950_assembly(launch: Launch) -> str:
    return Path(launch.files["amdgcn"]).read_text()


def gfx950_code(launch: Launch) -> list[str]:
    """The kernel's labels and instructions, without directives and comments."""
    body = gfx950_assembly(launch).partition(f"\n{launch.name}:")[2].partition(".Lfunc_end")[0]
    lines = (line.partition(";")[0].strip() for line in body.splitlines())
    return [line for line in lines if re.match(r"[a-z]|\.LBB", line)]


def _metadata(assembly: str, field: str) -> int:
    return int(re.findall(rf"\.{field}:\s+(\d+)", assembly)[0])


def gfx950_resources(launch: Launch) -> Gfx950Resources:
    assembly = gfx950_assembly(launch)
    names = [line.split()[0] for line in gfx950_code(launch) if not line.endswith(":")]
    return Gfx950Resources(
        workgroups=math.prod(launch.grid),
        waves=launch.metadata.num_warps,
        instructions=len(names),
        vector=sum(name.startswith("v_") for name in names),
        mfma=sum(name.startswith("v_mfma") for name in names),
        memory=sum(name.startswith(("buffer_", "global_")) for name in names),
        vgprs=_metadata(assembly, "vgpr_count"),
        spills=_metadata(assembly, "vgpr_spill_count") + _metadata(assembly, "sgpr_spill_count"),
        lds_bytes=launch.metadata.shared,
        barriers=names.count("s_barrier"),
    )


def _sass(launch: Launch) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", launch.files["cubin"]]
    return subprocess.check_output(command, text=True)


def waits_for_each_mma(launch: Launch) -> bool:
    """Whether ptxas gave up overlapping a Hopper kernel's warpgroup MMAs, which it does without an error."""
    code = _sass(launch)
    return "GMMA" in code and not re.search(r"DEPBAR\.LE gsb0, 0x[12]", code)


def serialises_mmas(launch: Launch) -> bool:
    """The same, for a kernel that waits for each batch of them: every MMA then ends a batch."""
    mmas = re.findall(r"GMMA.*;", _sass(launch))
    return bool(mmas) and all("gsb0" in mma for mma in mmas)


def misencodes_copies(launch: Launch) -> bool:
    """Whether a copy's descriptor starts at an odd register, which is an illegal instruction."""
    return bool(re.search(r"desc\[UR\d*[13579]\]", _sass(launch)))


def loaders_multiply_wide(launch: Launch) -> bool:
    """Whether a step of the grouped kernel's loaders has a multiply of 64 bits, which holds up the MMAs."""
    *steps, _ = _sass(launch).split("ARRIVES.LDGSTSBAR")
    return any(re.search(r"\bIMAD\.(WIDE|HI)", step.rpartition("BAR.SYNC")[2]) for step in steps)


def between_wait_and_loads(launch: Launch) -> list[str]:
    """Their names, from a kernel's wait for the launch before up to its last load."""
    names = re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", _sass(launch).partition("ACQBULK")[2])
    return names[: len(names) - names[::-1].index("LDG")]


def spills(launch: Launch) -> bool:
    """Whether the kernel keeps registers in memory, on either vendor's GPU."""
    if "amdgcn" in launch.files:
        return gfx950_resources(launch).spills > 0
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", launch.files["cubin"]]
    return int(re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))[0]) > 0
