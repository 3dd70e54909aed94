"""Inputs for the tests, and the one comparison."""

import pytest
import torch

from mxfp4mm import reference, submission

# Each is named after the tensor whose offsets get that far.
PAST_TWO_TO_THE_31 = [
    pytest.param((32769, 65536, 64), id="C"),
    pytest.param((2**20 + 1, 64, 4096), id="A"),
    pytest.param((3, 2**18 + 64, 16384), id="B"),
]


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


def ending_in(corner, m, n, allocate):
    """A, codes and scales of m and n rows from `allocate`. Their last rows are `corner`, whose N is 64."""
    (rows, k), device = corner[0].shape, corner[0].device
    a = allocate((m, k), dtype=torch.bfloat16, device=device)
    codes = allocate((n, k // 2), dtype=torch.uint8, device=device)
    scales = allocate(submission.padded_scale_shape(n, k), dtype=torch.uint8, device=device)
    a[-rows:], codes[-64:] = corner[0], corner[3].view(torch.uint8)
    scales[n - 64 : n] = corner[4].view(torch.uint8)[:64]
    return a, codes, scales


def replace_a(data, a):
    return (a, *data[1:])


def assert_close(output, expected):
    passed, message = reference.compare(output, expected)
    assert passed, message


def assert_right(data, output):
    assert_close(output, reference.ref_kernel(data))


def _from_element_one(tensor):
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return torch.cat([plain.new_zeros(1), plain.flatten()])[1:].view(plain.shape).view(tensor.dtype)


def _inside_a_larger(tensor):
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return torch.nn.functional.pad(plain, (3, 5, 1, 1), value=255)[1:-1, 3:-5].view(tensor.dtype)


def _transposed(tensor):
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return plain.T.contiguous().T.view(tensor.dtype)


LAYOUTS = [_from_element_one, _inside_a_larger, _transposed]
