"""How long the host takes to queue a call on a shape that it has seen before. Needs a GPU."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate

from mxfp4mm import reference, submission
from mxfp4mm.harness import cases, machine

THREE_LAUNCHES = cases.Case(64, 4096, 7168)  # on Hopper; no ranked shape has that many
BURSTS = 15
CALLS = 100  # Few enough that the GPU's queue never fills.


def host_microseconds(call: Callable[[], object]) -> float:
    """The median over the bursts, each of which starts on an idle GPU."""
    call()
    bursts = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        bursts.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(bursts)


def main() -> None:
    try:
        machine.require_gpu("host_time.py")
    except cases.InputError as error:
        sys.exit(str(error))
    rows = []
    for case in (*cases.RANKED, THREE_LAUNCHES):
        data = reference.generate_input(*case)
        calls = (partial(submission.custom_kernel, data), partial(torch.nn.functional.linear, data[0], data[1]))
        rows.append([str(case), *map(host_microseconds, calls), submission.plan_for(data[0], *data[3:]).path])
    print(f"{machine.headline()}; microseconds on the host\n")
    print(tabulate(rows, ["M,N,K", "mxfp4mm", "bf16 linear", "path"], tablefmt="pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
