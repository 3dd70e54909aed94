"""Start a workgroup's waves, and step them from barrier to barrier."""

import collections
import re

import numpy as np

from . import fp4, scalar, transfers, vector
from .assembly import VCC, VGPR, Registers, SimulationError
from .hazards import Hazards
from .memory import Lds
from .wave import LANES, Wave

_BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
    "s_cbranch_vccz": lambda wave: wave.read_scalar(Registers(VCC, 2), 2) == 0,
    "s_cbranch_vccnz": lambda wave: wave.read_scalar(Registers(VCC, 2), 2) != 0,
}
_ACROSS_LANES = re.compile("mfma|dpp|permlane|bpermute|_tr_|readfirstlane")
# The start state below is right for these settings only.
_ASSUMED = {
    "user_sgpr_dispatch_ptr": 0, "user_sgpr_queue_ptr": 0, "user_sgpr_dispatch_id": 0,
    "user_sgpr_kernarg_segment_ptr": 1, "user_sgpr_kernarg_preload_offset": 0, "enable_private_segment": 0,
    "system_vgpr_workitem_id": 0, "float_round_mode_32": 0, "float_denorm_mode_32": 3,
}  # fmt: skip


def _decode_control(name, operands, modifiers):
    if name == "s_waitcnt":
        limits = [(counter, modifiers.pop(counter)) for counter in ("vmcnt", "lgkmcnt") if counter in modifiers]
        return lambda wave: [wave.wait(*limit) for limit in limits]
    if name in _BRANCHES or name in ("s_nop", "s_barrier", "s_endpgm"):
        return lambda wave: None
    return None


def decode(instruction):
    """What the instruction does to a wave. Each decoder removes the modifiers that it honours."""
    modifiers = dict(instruction.modifiers)
    for decoder in (_decode_control, fp4.decode, transfers.decode, scalar.decode, vector.decode):
        if execute := decoder(instruction.name, instruction.operands, modifiers):
            if modifiers:
                raise SimulationError(f"unknown modifier in `{instruction.text}`")
            return execute
    raise SimulationError(f"unknown instruction `{instruction.text}`")


class Kernel:
    """A decoded program. `executed` counts the instructions that its waves have run, by name."""

    def __init__(self, program, waves, lds_bytes):
        if unknown := {key for key, value in _ASSUMED.items() if program.descriptor[key] != value}:
            raise SimulationError(f"unknown start state: {unknown}")
        self.program, self.waves, self.lds_bytes = program, waves, lds_bytes
        self.actions = [decode(instruction) for instruction in program.instructions]
        self.executed = collections.Counter()

    def _start(self, wave, workgroup, argument_block):
        # The first arguments arrive in registers. The code also loads them itself, for old firmware.
        descriptor = self.program.descriptor
        preloaded = argument_block.bytes.view(np.uint32)[: descriptor["user_sgpr_kernarg_preload_length"]]
        wave.write_scalar(Registers(0, 2), argument_block.address)
        wave.registers[2 : 2 + len(preloaded)] = preloaded[:, None]
        ids = [
            value
            for axis, value in zip("xyz", workgroup, strict=True)
            if descriptor[f"system_sgpr_workgroup_id_{axis}"]
        ]
        for number, value in enumerate(ids, start=descriptor["user_sgpr_count"]):
            wave.registers[number] = value
        wave.registers[VGPR] = wave.index * LANES + np.arange(LANES)

    def _steps(self, wave):
        """Run one wave, pausing at each barrier."""
        counter, hazards = 0, Hazards()
        while (instruction := self.program.instructions[counter]).name != "s_endpgm":
            wave.reads, wave.writes = [], []
            try:
                if not wave.all_active and _ACROSS_LANES.search(instruction.name):
                    raise SimulationError("unknown with some lanes off")
                self.actions[counter](wave)
                hazards.observe(instruction, wave.reads, wave.writes)
                if instruction.name == "s_barrier" and wave.in_flight["lgkmcnt"]:
                    raise SimulationError("LDS accesses are still in flight")
            except SimulationError as error:
                raise SimulationError(f"{error}, at `{instruction.text}`") from None
            self.executed[instruction.name] += 1
            taken = instruction.name in _BRANCHES and _BRANCHES[instruction.name](wave)
            counter = self.program.labels[instruction.operands[0]] if taken else counter + 1
            if instruction.name == "s_barrier":
                yield True

    def run(self, workgroup, memory, argument_block):
        lds = Lds(self.lds_bytes)
        waves = [Wave(index, memory, lds) for index in range(self.waves)]
        for wave in waves:
            self._start(wave, workgroup, argument_block)
        paths = [self._steps(wave) for wave in waves]
        with np.errstate(all="ignore"):
            while any(waiting := [next(path, False) for path in paths]):
                if not all(waiting):
                    raise SimulationError("only some waves reach a barrier")
                lds.barrier()
