"""Inputs for the tests, and the one comparison."""

import torch

from mxfp4mm import reference


def from_matrices(a, b):
    return reference.pack_input(a.bfloat16(), b.bfloat16(), *reference.quantize(b))


def varied(m, n, k, seed=0, device="cpu"):
    """Gaussian values whose scales differ between rows and groups, so that a wrong scale shows.

    Only odd seeds give weights of 7 and more, for which the Hopper kernels change their arithmetic.
    """
    draw = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

    def matrix(rows):
        sizes = 2.0 ** torch.randint(-3, 2, (rows, k // 32, 1), **draw)
        return (torch.randn((rows, k // 32, 32), **draw) * sizes).flatten(1).bfloat16()

    return from_matrices(matrix(m), matrix(n) * (1 if seed % 2 else 0.5))


def replace_a(data, a):
    return (a, *data[1:])


def assert_close(output, expected):
    passed, message = reference.compare(output, expected)
    assert passed, message


def assert_right(data, output):
    assert_close(output, reference.ref_kernel(data))
