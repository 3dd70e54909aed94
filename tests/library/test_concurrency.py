"""The library's layers, called from several threads, each on a stream of its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mxfp4mm import Experts, Linear

from ..support.experts import dense_weights, random_routing
from ..support.paths import dispatching

TOKENS = (1, 9, 40, 300)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("kind", [Linear, Experts])
def test_threads_that_make_their_first_calls_together_agree_with_one_alone(device, kind, bits):
    dense = dense_weights(5, 1024, 96)
    if kind is Linear:
        layer = Linear._from_dense(dense[0][0], dense[2][0], bits).to(device)
    else:
        layer = Experts.from_dense(*dense, activation_bits=bits).to(device)
    inputs = [
        [x.to(device) for x in random_routing(n, 5, 3, hidden=1024)[: 1 if kind is Linear else 3]] for n in TOKENS
    ]
    turns, start = 40 if device == "cuda" else 2, threading.Barrier(len(TOKENS))

    def work(first):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            outputs = [layer(*inputs[(first + turn) % len(TOKENS)]) for turn in range(turns)]
            return [output.cpu() for output in outputs]

    with dispatching(), ThreadPoolExecutor(len(TOKENS)) as pool:
        results = list(pool.map(work, range(len(TOKENS))))
    alone = [layer(*some).cpu() for some in inputs]
    for first, outputs in enumerate(results):
        assert all(torch.equal(output, alone[(first + turn) % len(TOKENS)]) for turn, output in enumerate(outputs))
