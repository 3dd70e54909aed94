"""A stand-in MI355X: Triton compiles and launches as usual, and the launches are simulated."""

import contextlib
import functools
import itertools
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from mxfp4mm.bench import offline

from .assembly import SimulationError, parse
from .memory import Memory, Region
from .workgroup import Kernel

_LARGEST_POISONED = 1 << 28


class _TensorLog(TorchFunctionMode):
    """Learns the extent of each tensor whose address is taken. `new_empty` makes an output."""

    def __init__(self):
        super().__init__()
        self.regions = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.new_empty and result.numel():
            region = self.regions[result.data_ptr()] = Region(result, result.data_ptr(), is_output=True)
            if region.size <= _LARGEST_POISONED:
                region.bytes[:] = 0xFF  # NaN, in every float type
        elif function is torch.Tensor.data_ptr and result not in self.regions and args[0].is_contiguous():
            self.regions[result] = Region(args[0], result, is_output=False)
        return result


class SimulatedGpu:
    """Within `running`, CPU tensors count as being on a gfx950.

    `select(launch, workgroups)` picks the workgroups to run; then unwritten outputs are no error.
    `edit(launch, lines)` changes the assembly, to plant a fault.
    """

    def __init__(self, select=None, edit=None):
        self.select, self.edit = select, edit
        self.launches = []
        self.executed = []  # for each launch, its instructions by name
        self.loads = []  # for each launch, those of the last workgroup that ran
        self._log = None

    def _argument_block(self, launch, program):
        kinds = launch.signature.values()
        values = [value for value, kind in zip(launch.arguments, kinds, strict=True) if kind != "constexpr"]
        values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
        block = bytearray(program.descriptor["kernarg_size"])
        # Triton's launcher adds two scratch pointers, which are null for our kernels.
        for value, (offset, size) in zip([*values, 0, 0], program.argument_layout, strict=True):
            block[offset : offset + size] = value.to_bytes(size, "little")
        tensor = torch.frombuffer(block, dtype=torch.uint8)
        return Region(tensor, tensor.data_ptr(), is_output=False), values

    def _simulate(self, launch):
        self.launches.append(launch)
        program = parse(launch, self.edit and (lambda lines: self.edit(launch, lines)))
        kernel = Kernel(program, launch.metadata.num_warps, launch.metadata.shared)
        block, values = self._argument_block(launch, program)
        regions = [self._log.regions[value] for value in values if value in self._log.regions]
        workgroups = [ids[::-1] for ids in itertools.product(*map(range, launch.grid[::-1]))]
        for workgroup in self.select(launch, workgroups) if self.select else workgroups:
            memory = Memory([*regions, block])
            kernel.run(workgroup, memory, block)
        self.loads.append(memory.loads)
        self.executed.append(kernel.executed)
        for region in regions:
            if region.is_output and not self.select and not region.written.all():
                raise SimulationError(f"{launch.name} left {(~region.written).sum()} bytes of an output never written")

    @contextlib.contextmanager
    def running(self, submission=None):
        """`submission` is a module whose dispatch should see a GPU behind CPU tensors."""
        self._log = _TensorLog()
        with contextlib.ExitStack() as stack:
            if submission:
                ask_triton = functools.partial(submission.architecture_of, torch.device("cuda"))
                stack.enter_context(
                    mock.patch.object(submission, "architecture_of", side_effect=lambda _: ask_triton())
                )
            stack.enter_context(offline.standing_in(offline.GFX950, self._simulate))
            stack.enter_context(self._log)
            yield self
