"""The leaderboard's types."""

from typing import TypeAlias, TypedDict

from torch import Tensor

# A, B, B_q, B_shuffle, B_scale_sh
input_t: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
output_t: TypeAlias = Tensor


class TestSpec(TypedDict):
    m: int
    n: int
    k: int
    seed: int
