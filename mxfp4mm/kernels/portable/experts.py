"""The experts' multiplies in plain Triton: for any GPU that has no tuned kernel, and for the interpreter."""

import dataclasses
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.base import INTERPRETED, cdiv, power_of_two
from ..common.problem import as_constants
from ..common.rows import Form
from ..common.scales import row_bytes
from ..moe.epilogue import finish
from ..moe.launch import Start
from ..moe.plan import Config
from ..moe.problem import Mixture, Projection
from ..moe.tiles import choice_of, row_of_a, row_of_b, row_tile
from .linear import Operands, general_options, general_sums


@triton.jit
def _experts_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    P: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    SCALED_DOT: tl.constexpr,
) -> None:
    """A program holds some columns of a row tile, over all of K."""
    tile = row_tile(ids, table, tl.program_id(0) // COLUMN_TILES, P.experts)
    if tile.rows == 0:
        return
    row, column = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    first_b_row = tile.expert.to(tl.int64) * P.n
    codes += first_b_row * (P.k // (2 if SCALED_DOT else 8))
    scales += first_b_row * (row_bytes(P.k, P.format) // 4)
    choice = choice_of(order, tile, row)
    a_row, b_row = row_of_a(choice, tile, row, P), row_of_b(column, P)[:, None]
    operands = Operands(a, codes, scales, a_row, row < tile.rows, b_row, (column < P.width)[:, None])
    total = general_sums(operands, a_scales, 0, P, BLOCK_K, 1, SCALED_DOT)
    finish(out, total, bias, weights, choice, tile, row, column[None, :], P)


@dataclasses.dataclass(frozen=True)
class GeneralExperts:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    scaled_dot: bool = False  # on gfx950, where 4 and 8 bits then go to the scaled MFMA as they are
    splits: ClassVar[int] = 1
    combines: ClassVar[bool] = False

    def form(self, projection: Projection) -> Form | None:
        return Form.of(projection.k, projection.bits, self.scaled_dot)

    def launcher(self, mixture: Mixture, projection: Projection, block_m: int, handed: int) -> Start:
        column_tiles = cdiv(projection.columns, self.block_n)
        start = _experts_kernel[(mixture.most_tiles(block_m) * column_tiles,)]
        tiles = (self.block_m, self.block_n, self.block_k, column_tiles)
        constants = (as_constants(projection), *tiles, self.scaled_dot)
        code_type = torch.uint8 if self.scaled_dot else torch.int32
        options = general_options(self.warps, 2 if self.scaled_dot else 3, self.scaled_dot)

        def run(a: Tensor, a_scales: Tensor | None, codes: Tensor, scales: Tensor, *rest: Tensor | None) -> None:
            start(a, a_scales, codes.view(code_type), scales.view(torch.int32), *rest, *constants, **options)

        return run


def choose_general_experts(mixture: Mixture, scaled_dot: bool = False) -> Config:
    """Tiles hold twice an expert's mean share, so that few are read twice. They fit 64 KiB of shared memory."""
    scaled_dot = scaled_dot and mixture.format == "mxfp4"
    shortest = 16 if scaled_dot or torch.version.hip else 8  # of the vendor's MMAs
    rows = power_of_two(int(2 * mixture.rows_per_expert), shortest, 128 if mixture.rows_per_expert >= 256 else 64)
    if INTERPRETED:  # Its time goes by the number of tiles.
        block_n, block_k = 256, 512
    elif scaled_dot and mixture.activation_bits != 16:  # The scaled MFMA is 128 deep.
        block_n, block_k = (128, 128) if rows > 32 else (64, 256)
    else:
        block_n, block_k = (128, 64) if rows > 32 else (64, 128)
    multiply = GeneralExperts(rows, block_n, block_k, 8 if rows == 128 else 4, scaled_dot)
    return Config(1 if mixture.tokens == 1 and not mixture.capacity else rows, multiply, multiply)
