"""Sums held as a tuple of scalars, for warpgroup MMAs in PTX.

Lane 4 r + c holds, for each eight rows of A, rows 2 c and 2 c + 1:
first with its *top* row of B, which is row r of its warp's sixteen, and then with its *low* row, r + 8.
"""

from collections.abc import Iterable, Mapping

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit


@compile_time
def describe_rows(a: str, places: Iterable[int], pitch: int = 1024, swizzle: int = 128) -> str:
    """The descriptors of a batch of MMAs. `a` is an address over 16, and their `places` are so many sixteen bytes on.

    Each eight rows of `swizzle` bytes lie together, and the next eight `pitch` bytes on.
    """
    # Each costs one instruction, but only as a 64-bit add, and only before any jump.
    adds = "".join(f".reg .b64 rows{place}; add.s64 rows{place}, rows, {place};" for place in places)
    return f".reg .b64 rows; mov.b64 rows, {{{a}, {128 // swizzle << 30 | pitch // 16}}}; {adds}"


@compile_time
def mma_text(kind: str, rows: int, first_accumulator: int, first_weight: int, place: int, keep: str = "1") -> str:
    """One MMA on 32 bytes of each row of A, from a `place` that has been described."""

    def operands(first: int, count: int) -> str:
        return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"

    depth, untransposed = (32, "") if kind == "e4m3" else (16, ", 0")
    registers = f"{operands(first_accumulator, rows // 2)}, {operands(first_weight, 4)}"
    return f"""wgmma.mma_async.sync.aligned.m64n{rows}k{depth}.f32.{kind}.{kind}
        {registers}, rows{place}, {keep}, 1, 1{untransposed};"""


@compile_time
def one_in_flight(descriptors: str, mmas: Iterable[str]) -> str:
    """Start the `mmas` as a batch, and wait for the batch before."""
    return f"""{{
        {descriptors}
        wgmma.fence.sync.aligned;
        {"".join(mmas)}
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 1;
    }}"""


@compile_time
def batch_text(kind: str, rows: int, first: int, count: int, is_boxed: bool) -> str:
    """MMAs of a chunk, from its `first`. Its rows of A lie in boxes of 128 bytes a row, or else in atoms of 64.

    After the accumulators come four words of weights for each MMA, and the address over 16 of those rows.
    """
    swizzle, across = (128, 4) if is_boxed else (64, 2)  # bytes of a row, and the MMAs that share them
    places = [i // across * rows * swizzle // 16 + i % across * 2 for i in range(first, first + count)]
    mmas = (mma_text(kind, rows, 0, rows + 4 * i, place) for i, place in enumerate(places))
    return one_in_flight(describe_rows(f"${rows + 4 * count}", places, 8 * swizzle, swizzle), mmas)


@compile_time
def by_height(case: str, bodies: Mapping[int, str], opening: str) -> str:
    """Run number `case` of the `bodies`."""
    cases = (f"height{height}: wgmma.fence.sync.aligned; {body} bra.uni done;" for height, body in bodies.items())
    targets = ", ".join(f"height{height}" for height in bodies)
    jump = f"heights: .branchtargets {targets}; brx.idx.uni {case}, heights;" if len(bodies) > 1 else ""
    return f"""{{
        {opening}
        {jump}
        {"".join(cases)}
        done:
    }}"""


@compile_time
def _in_place(accumulators: int, others: int) -> str:
    return ",".join(["=f"] * accumulators + [str(i) for i in range(accumulators)] + ["r"] * others)


@gluon_jit
def update(text: tl.constexpr, acc: tl.tuple, others: tl.tuple) -> tl.tuple:
    """The operands of `text` are the accumulators twice, and then the `others`."""
    constraints: tl.constexpr = _in_place(len(acc), len(others))
    return gl.inline_asm_elementwise(text, constraints, acc + others, (gl.float32,) * len(acc), False, 1)


@gluon_jit
def zero_accumulators(ROWS: tl.constexpr) -> tl.tuple:
    return (gl.to_tensor(0.0),) * (ROWS // 2)


@gluon_jit
def finish_mmas(acc: tl.tuple) -> tl.tuple:
    return update("wgmma.wait_group.sync.aligned 0;", acc, ())


@gluon_jit
def biased(acc: tl.tuple, biases: tl.tuple) -> tl.tuple:
    """`biases` are those of the top and the low row of B, or none."""
    totals = ()  # type: tuple
    for i in gl.static_range(len(acc)):
        totals += (acc[i] + biases[i // 2 % 2] if len(biases) > 0 else acc[i],)
    return totals
