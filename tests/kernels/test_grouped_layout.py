"""The grouped kernel's shared memory. A wrong place for the codes still gives right results, only more slowly."""

import itertools
from types import SimpleNamespace

import pytest

from mxfp4mm.kernels.hopper.common.launch import shared_limit
from mxfp4mm.kernels.hopper.grouped import layout

LINE, PIECE = 128, 16


@pytest.fixture(params=itertools.product((False, True), repeat=2), ids=str)
def mode(request):
    return SimpleNamespace(interleaved=request.param[0], e4m3=request.param[1])


def _place(mode, group, row, is_low, slab=1):
    own = int(layout.codes_at.fn(row, is_low, mode)) ^ layout.group_swizzle.fn(group, mode)
    return slab * layout.SLAB_BYTES.value + group * layout.GROUP_BYTES.value + own


def test_a_line_of_memory_lands_in_one_line_under_one_xor(mode):
    in_memory = [(i // 2, i % 2) if mode.interleaved else (i % 32, i // 32) for i in range(64)]
    starts = set()
    for group, first in itertools.product(range(4), range(0, 64, 8)):
        places = [_place(mode, group, *row) for row in in_memory[first : first + 8]]
        assert places == [places[0] ^ PIECE * i for i in range(8)]
        starts.add(places[0] // LINE)
    assert len(starts) == 32


def test_eight_lanes_that_read_together_meet_in_no_bank(mode):
    rows, groups = (2, 4) if mode.e4m3 else (8, 1)
    for first_row, first_group, is_low in itertools.product(range(0, 32, rows), range(0, 4, groups), (0, 1)):
        lanes = itertools.product(range(first_group, first_group + groups), range(first_row, first_row + rows))
        assert {_place(mode, group, row, is_low) % LINE for group, row in lanes} == set(range(0, LINE, PIECE))


@pytest.mark.parametrize(("ctas", "budget"), layout.BUDGETS.items())
def test_a_budget_fits_its_share_of_an_sm_with_five_stages_of_8_bits(ctas, budget):
    assert layout.ITEMS.value * layout.ITEM_BYTES.value <= layout.RING_AT.value
    assert layout.shared_bytes(budget.ring_bytes, budget.buffers) <= shared_limit(ctas)
    assert 5 * (layout.ROWS_AT.value + budget.tallest * 128) <= budget.ring_bytes
