"""Assembly text to instructions."""

import re
import struct
from typing import NamedTuple

from mxfp4mm.bench import resources

# One numbering for all registers. a0 follows v255.
SGPR, VCC, EXEC, VGPR, AGPR, REGISTER_COUNT = 0, 106, 126, 128, 384, 640


class SimulationError(Exception):
    """The code did something wrong, or something that the simulator does not know."""


class Registers(NamedTuple):
    first: int
    count: int
    sign_extended: bool = False
    absolute: bool = False

    @property
    def numbers(self):
        return range(self.first, self.first + self.count)


class Instruction(NamedTuple):
    text: str
    name: str
    operands: tuple  # Registers, an int, or a label
    modifiers: dict


class Program(NamedTuple):
    instructions: list
    labels: dict
    descriptor: dict  # the .amdhsa_ directives
    argument_layout: list  # (offset, size) in the kernel's argument block


def _operand(text):
    if extended := re.fullmatch(r"sext\((\w+)\)", text):
        return _operand(extended[1])._replace(sign_extended=True)
    if magnitude := re.fullmatch(r"\|(\w+)\|", text):
        return _operand(magnitude[1])._replace(absolute=True)
    if text == "exec":
        return Registers(EXEC, 2)
    if text == "vcc":
        return Registers(VCC, 2)
    if match := re.fullmatch(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])", text):
        first = int(match[2] or match[3])
        return Registers({"s": SGPR, "v": VGPR, "a": AGPR}[match[1]] + first, int(match[4] or first) - first + 1)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return int(text, 0)
    if re.fullmatch(r"-?(0\.5|[124]\.0)", text):
        return struct.unpack("<I", struct.pack("<f", float(text)))[0]
    if text.startswith(".LBB") or text == "off":
        return text
    raise SimulationError(f"unknown operand {text!r}")


def _modifier(text):
    if counter := re.fullmatch(r"(\w+)\((\d+)\)", text):
        return counter[1], int(counter[2])
    key, _, value = text.partition(":")
    if value.startswith("["):
        return key, tuple(map(int, value[1:-1].split(",")))
    return key, int(value, 0) if value[:1].isdigit() else value or True


def parse_instruction(text):
    name, *words = text.split()
    operands = []
    while words and name != "s_waitcnt":
        word = words.pop(0)
        operands.append(_operand(word.rstrip(",")))
        if not word.endswith(","):
            break
    if any(getattr(operand, "absolute", False) for operand in operands) and not name.startswith("v_cvt_f32_f16"):
        raise SimulationError(f"unknown modifier in `{text}`")
    return Instruction(text, name, tuple(operands), dict(map(_modifier, words)))


def parse(launch, edit=None):
    """The program of a launch. `edit` may change its lines first, to plant a fault."""
    lines = resources.gfx950_code(launch)
    instructions, labels = [], {}
    for line in edit(lines) if edit else lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        else:
            instructions.append(parse_instruction(line))
    assembly = resources.gfx950_assembly(launch)
    descriptor = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)}
    layout = [tuple(map(int, pair)) for pair in re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)", assembly)]
    return Program(instructions, labels, descriptor, layout)
