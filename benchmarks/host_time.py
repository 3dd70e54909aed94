"""What the library adds to the host's time for a call, in eager mode. Needs a GPU."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate

import mxfp4mm
from mxfp4mm import reference, submission
from mxfp4mm.bench import cases, machine, timing


def calls_for(case: cases.Case) -> dict[str, Callable[[], object]]:
    data = reference.generate_input(*case)
    a, b = data[:2]
    layer = mxfp4mm.Linear.from_quantized(*mxfp4mm.quantize(b), activation_bits=4)
    return {
        "custom_kernel": partial(submission.custom_kernel, data),
        "matmul": partial(mxfp4mm.matmul, a, mxfp4mm.Weight(layer.codes, layer.scales), activation_bits=4),
        "Linear": partial(layer, a),
        "bf16 nn.Linear": partial(torch.nn.Linear(case.k, case.n, bias=False, device=a.device, dtype=a.dtype), a),
    }


@torch.inference_mode()
def main() -> None:
    try:
        machine.require_gpu("host_time.py")
    except cases.InputError as error:
        sys.exit(str(error))
    rows = [{"M,N,K": str(case), **timing.host_microseconds(calls_for(case))} for case in cases.RANKED]
    print(f"{machine.headline()}; microseconds on the host, in inference mode\n")
    print(tabulate(rows, "keys", tablefmt="pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
