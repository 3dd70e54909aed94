"""The best of a token's many experts, in far fewer instructions than sorting them all. It is for plain Triton.

Every 32nd expert falls in one *column*. The `top_k` highest of the columns' maxima are so many experts, so none below
the lowest of those is among the best. Few *candidates* are left. Eight threads hold each entry of a list, and count
those ahead of it. An entry is a word that breaks ties, and a key.
"""

import triton
import triton.language as tl

from ..common.base import compile_time
from .common.ptx import ptx, read_four_words, read_two_words, read_word, thread_number, write_word

WARPS, ENTRIES = tl.constexpr(8), tl.constexpr(32)
_THREADS = tl.constexpr(32 * WARPS)
SIZES = range(_THREADS.value, 2049)  # Fewer experts are sorted as quickly, and more would not fit the shared memory.
# Shared memory has the list of maxima first, and the scores last. All before the keys starts as zeros, so the lowest
# key that counts is kept inverted.
_CANDIDATES_AT, _BEST_AT, _COUNT_AT, _LOWEST_AT, _KEYS_AT = map(tl.constexpr, (256, 512, 640, 644, 1024))
# ptxas would first add up a warp's amounts if it knew that their addresses agree, which takes longer.
_TAKE_PLACES = tl.constexpr("""{
    .reg .pred wanted;
    .reg .b32 at;
    mov.b32 at, %lanemask_le;
    and.b32 at, at, 1;
    add.u32 at, at, $1;
    setp.ne.b32 wanted, $2, 0;
    mov.b32 $0, 0;
    @wanted atom.shared.add.u32 $0, [at + -1], $2;
}""")


@compile_time
def _declaring_text(size: int) -> str:
    return f"{{ .shared .align 16 .b8 lists[{_KEYS_AT.value + 8 * size}]; mov.u32 $0, lists; }}"


@triton.jit
def empty_lists(SIZE: tl.constexpr) -> tl.tensor:
    """Their address, for SIZE experts."""
    lists = ptx(_declaring_text(SIZE), ())
    ptx("st.shared.b32 [$1], 0;", (lists + 4 * thread_number(),))
    tl.debug_barrier()
    return lists


@triton.jit
def _joined(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)


@triton.jit
def _own_entry(at: tl.tensor) -> tl.tuple:
    """This thread's entry of a list, and how many are ahead of it."""
    thread, ahead = thread_number(), 0
    own = read_two_words(at + (thread & -8))
    for half in tl.static_range(2):
        others = read_four_words(at + 16 * (thread & 7) + 128 * half)
        for i in tl.static_range(0, 4, 2):
            ahead += _joined(others[i], others[i + 1]) > _joined(own[0], own[1])
    # One sum serves a warp's four entries, with a byte for each.
    return own, ptx("redux.sync.add.u32 $0, $1, -1;", (ahead << (thread & 24),)) >> (thread & 24) & 255


@triton.jit
def list_candidates(
    keys: tl.tensor, scores: tl.tensor, numbers: tl.tensor, lists: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """How many there are, by their unsigned `keys`. Those beyond the ENTRIES are lost."""
    write_word(lists + _KEYS_AT + 4 * numbers, keys)
    write_word(lists + _KEYS_AT + 4 * (keys.numel + numbers), scores)
    ptx("red.shared.max.u32 [$1 + 4], $2;", (lists + 8 * (numbers & 31), keys))
    tl.debug_barrier()
    thread, own, found = thread_number(), (), 0  # type: tl.tensor, tuple, tl.tensor
    for first in tl.static_range(0, keys.numel, _THREADS):
        own += (read_word(lists + _KEYS_AT + 4 * (first + thread)).to(tl.uint32),)
    maximum, ahead = _own_entry(lists)
    if (ahead < TOP_K) & (thread & 7 == 0):
        ptx("red.shared.max.u32 [$1], $2;", (lists + _LOWEST_AT, ~maximum[1]))
    tl.debug_barrier()
    lowest = (~read_word(lists + _LOWEST_AT)).to(tl.uint32)
    for i in tl.static_range(len(own)):
        found += own[i] >= lowest
    place = ptx(_TAKE_PLACES, (lists + _COUNT_AT, found))
    for i in tl.static_range(len(own)):
        if (own[i] >= lowest) & (place < ENTRIES):
            at = lists + _CANDIDATES_AT + 8 * place
            ptx("st.shared.v2.b32 [$1], {$2, $3};", (at, ~(thread + i * _THREADS), own[i]))
        place += own[i] >= lowest
    tl.debug_barrier()
    return read_word(lists + _COUNT_AT)


@triton.jit
def best_candidates(places: tl.tensor, lists: tl.tensor, TOP_K: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """The numbers and scores of the experts in those `places`. Of equals, the first wins."""
    candidate, ahead = _own_entry(lists + _CANDIDATES_AT)
    if (ahead < TOP_K) & (thread_number() & 7 == 0):
        write_word(lists + _BEST_AT + 4 * ahead, ~candidate[0])
    tl.debug_barrier()
    best = read_word(lists + _BEST_AT + 4 * places)
    return best, read_word(lists + _KEYS_AT + 4 * (SIZE + best)).to(tl.float32, bitcast=True)
