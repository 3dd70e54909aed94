"""The scheduling warp. It takes each item late, so that the CTAs end together, looks up its rows, and hands it over."""

import triton.language as tl

from ...common.base import gl, gluon_jit
from ...moe.epilogue import load_routing_weight
from ...moe.tiles import DOWN_COUNTER, UP_COUNTER, choice_of, row_tile, slot_of
from ..common.barriers import arrive, await_phase, await_signals
from ..common.handover import await_tile, report_columns
from ..common.ptx import first_lanes, ptx, thread_number, write_word
from .layout import (
    DEPTH_AT,
    FREE_AT,
    INDICES_AT,
    ITEMS,
    READY_AT,
    ROW_SCALES_AT,
    WANTED,
    WANTED_THREADS,
    WEIGHTS_AT,
    Sizes,
    a_pitch,
    item_at,
)

_TAKE_NUMBER = tl.constexpr("""{
    .reg .pred leader;
    setp.eq.b32 leader, $2, 0;
    mov.b32 $0, 0;
    @leader atom.relaxed.gpu.global.add.u32 $0, [$1], 1;
}""")
_WRITE_FIELDS = tl.constexpr(f"""{{
    .reg .pred leader;
    setp.eq.b32 leader, $2, 0;
    @leader st.shared.v4.b32 [$1], {{$3, $4, $5, $6}};
    @leader st.shared.v2.b32 [$1 + {DEPTH_AT.value}], {{$7, $8}};
}}""")


@gluon_jit
def _start_of(split: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Along K. That is also the start of a block of scales."""
    return split * sizes.k // sizes.splits + 255 & -256


@gluon_jit
def _hand_over(
    table: tl.tensor, tile: tl.tensor, first_slab: tl.tensor, turn: tl.tensor, sizes: Sizes, M: tl.constexpr
) -> None:
    """Report an item's gated columns, once the multiplying warps have written them."""
    if tile < sizes.handed:
        await_phase(item_at(turn) + FREE_AT, turn // ITEMS)
        slabs = gl.minimum(sizes.slabs - first_slab, sizes.span)
        report_columns(table, tile, slabs * (32 if M.is_gated else 64), thread_number() & 31)


@gluon_jit
def schedule_items(
    a_scales: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    sizes: Sizes,
    M: tl.constexpr,
) -> None:
    """Lane i holds rows i, i + 32, ... A row's *index* is its token in the up multiply, and its results' in the down.

    Tokens to gather are left as their offsets in bytes, in the order in which the loaders read them.
    """
    lane, spans = thread_number() & 31, (sizes.slabs + sizes.span - 1) // sizes.span
    place, pitch = ((lane & 16) + (lane & 3) * 4 + (lane >> 2 & 3), a_pitch(sizes, M)) if M.gathers else (lane, 1)
    number, turn, rows, before = gl.program_id(0), 0, 1, 0
    while rows > 0:
        tile_number, split, start, end = number // spans, 0, 0, sizes.k
        if M.gate is None:
            tile_number, split = tile_number // sizes.splits, tile_number % sizes.splits
            start, end = _start_of(split, sizes), gl.minimum(_start_of(split + 1, sizes), sizes.k)
            await_tile(table, tile_number, sizes.handed, sizes.k << M.is_rounded)
        tile = row_tile(None, table, gl.minimum(tile_number, sizes.most_tiles - 1), 0)
        rows, at = first_lanes(gl.where(tile_number < sizes.most_tiles, tile.rows, 0)), item_at(turn)
        await_phase(at + FREE_AT, turn // ITEMS + 1)
        fields = rows, tile.expert, tile.first_slot, number % spans * sizes.span, end - start, start >> 7
        ptx(_WRITE_FIELDS, (at, lane) + fields)
        if rows > 0:
            indices, scales, factors = (), (), ()  # type: tuple, tuple, tuple
            for first in gl.static_range(0, M.tallest, 32):
                choice = choice_of(order, tile, first + lane)
                indices += (choice if M.gate is None else choice // sizes.top_k,)
            for i in gl.static_range(len(indices)):
                if M.e4m3:
                    row = slot_of(tile, 32 * i + lane) if M.gate is None else indices[i]
                    scales += (gl.load(a_scales + row, volatile=M.gate is None),)  # L1 may hold an earlier tile's line.
                if M.gate is None:
                    factors += (load_routing_weight(weights, indices[i]),)
            for i in gl.static_range(len(indices)):
                index = indices[i] * sizes.splits + split if M.gate is None else indices[i] * pitch
                write_word(at + 4 * place + (INDICES_AT + 128 * i), index)
                if M.e4m3:
                    write_word(at + 4 * lane + (ROW_SCALES_AT + 128 * i), scales[i])
                if M.gate is None:
                    write_word(at + 4 * lane + (WEIGHTS_AT + 128 * i), factors[i])
        arrive(at + READY_AT)
        if M.gate is not None:
            if turn > 0:
                _hand_over(table, before // spans, before % spans * sizes.span, turn - 1, sizes, M)
            before = number
        if rows > 0:
            await_signals(WANTED, WANTED_THREADS)
            counter = table + (DOWN_COUNTER if M.gate is None else UP_COUNTER)
            number = gl.num_programs(0) + first_lanes(ptx(_TAKE_NUMBER, (counter, lane)))
        turn += 1
