"""Hopper's sort of a small batch: one program, whose counters are in shared memory, so that it reads L2 only once.

Scalars here differ between threads. Tensors will not do: Triton repeats their PTX for each layout, atomics included.
"""

import triton
import triton.language as tl

from .tiles import BLOCK, ENTRY, HEADER, clear, entry_of, expert_of, height_of

MOST_CHOICES, MOST_EXPERTS = tl.constexpr(2048), tl.constexpr(1024)
THREADS = tl.constexpr(256)

# Words of shared memory: each expert's count, then its first place, then two sums for each warp.
_PLACES_AT, _SUMS_AT = MOST_EXPERTS, tl.constexpr(2 * MOST_EXPERTS)
_ALLOCATE = tl.constexpr(f"{{ .shared .b32 words[{_SUMS_AT.value + 64}]; mov.u32 $0, words; }}")
_TAKE_RANK = tl.constexpr("""{
    .reg .pred known;
    setp.ge.s32 known, $2, 0;
    mov.b32 $0, 0;
    @known atom.shared.add.u32 $0, [$1], 1;
}""")
_ADD_FROM_BELOW = tl.constexpr("""{
    .reg .pred exists;
    .reg .b32 below;
    shfl.sync.up.b32 below|exists, $1, $2, 0, -1;
    selp.b32 below, below, 0, exists;
    add.s32 $0, $1, below;
}""")
_STORE = tl.constexpr("{ .reg .pred wanted; setp.ne.b32 wanted, $3, 0; @wanted st.global.b32 [$1], $2; }")


@triton.jit
def _ptx(text: tl.constexpr, first: tl.tensor = 0, second: tl.tensor = 0) -> tl.tensor:
    return tl.inline_asm_elementwise(text, "=r,r,r", [first, second], tl.int32, False, 1)


@triton.jit
def _read(shared: tl.tensor, word: tl.tensor) -> tl.tensor:
    return _ptx("ld.shared.b32 $0, [$1];", shared + 4 * word)


@triton.jit
def _write(shared: tl.tensor, word: tl.tensor, value: tl.tensor) -> None:
    _ptx("st.shared.b32 [$1], $2;", shared + 4 * word, value)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, wanted: tl.tensor = True) -> None:
    """Triton would store only the first thread's scalar."""
    tl.inline_asm_elementwise(_STORE, "=r,l,r,r", [pointer, value, tl.cast(wanted, tl.int32)], tl.int32, False, 1)


@triton.jit
def _sums_ahead(shared: tl.tensor, thread: tl.tensor, values: tl.tuple) -> tl.tuple:
    """For each of two `values`, the sum over the threads before this one."""
    lane, warp, in_warp, ahead = thread & 31, thread >> 5, (), ()  # type: tl.tensor, tl.tensor, tuple, tuple
    for i in tl.static_range(2):
        total = values[i]
        for bit in tl.static_range(5):
            total = _ptx(_ADD_FROM_BELOW, total, 1 << bit)
        in_warp += (total,)
    if lane == 31:
        for i in tl.static_range(2):
            _write(shared, _SUMS_AT + 32 * i + warp, in_warp[i])
    tl.debug_barrier()
    for i in tl.static_range(2):
        of_warp = tl.where(lane < warp, _read(shared, _SUMS_AT + 32 * i + lane % (THREADS // 32)), 0)
        ahead += (_ptx("redux.sync.add.s32 $0, $1, -1;", of_warp) + in_warp[i] - values[i],)
    return ahead


@triton.jit
def _slots_and_places(count: tl.tensor) -> tl.tensor:
    """What an expert takes of each, in the halves of a word."""
    return count + ((count + 7 & -8) << 16)


@triton.jit
def sort_alone(
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    block_m: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Thread t holds choices t, t + THREADS, ..., and the counts and tiles of a few neighbouring experts."""
    OWN_EXPERTS: tl.constexpr = (EXPERTS + THREADS - 1) // THREADS
    thread, shared = _ptx("mov.u32 $0, %tid.x;"), _ptx(_ALLOCATE)
    experts, ranks, counts = (), (), ()  # type: tuple, tuple, tuple
    for first in tl.static_range(0, MOST_CHOICES, THREADS):
        experts += (expert_of(ids, first + thread, first + thread < choices, EXPERTS),)
    for i in tl.static_range(OWN_EXPERTS):
        _write(shared, thread * OWN_EXPERTS + i, 0)
    clear(order, 0, choices + 7 * EXPERTS, BLOCK)
    clear(table, 0, HEADER + most_tiles * ENTRY, BLOCK)
    tl.debug_barrier()
    for i in tl.static_range(len(experts)):
        ranks += (_ptx(_TAKE_RANK, shared + 4 * experts[i], experts[i]),)
    tl.debug_barrier()

    taken, tiles = 0, 0
    for i in tl.static_range(OWN_EXPERTS):
        counts += (_read(shared, thread * OWN_EXPERTS + i),)
        taken += _slots_and_places(counts[i])
        tiles += tl.cdiv(counts[i], block_m)
    taken, tile = _sums_ahead(shared, thread, (taken, tiles))
    for i in tl.static_range(OWN_EXPERTS):
        expert, height, done = thread * OWN_EXPERTS + i, block_m, 0
        _write(shared, _PLACES_AT + expert, taken >> 16)
        if counts[i] > block_m:  # Most experts need not wait for these divisions.
            height = height_of(counts[i], tl.cdiv(counts[i], block_m), block_m)
        while done < counts[i]:
            entry = entry_of(tl.minimum(counts[i] - done, height), expert, (taken & 65535) + done, (taken >> 16) + done)
            for word in tl.static_range(ENTRY):
                _store(table + HEADER + tile * ENTRY + word, entry[word])
            tile, done = tile + 1, done + height
        taken += _slots_and_places(counts[i])
    _store(table, taken & 65535, thread == THREADS - 1)
    tl.debug_barrier()

    for i in tl.static_range(len(experts)):
        place = _read(shared, _PLACES_AT + tl.maximum(experts[i], 0)) + ranks[i]
        _store(order + place, i * THREADS + thread, experts[i] >= 0)
