"""PTX that Gluon does not offer: a thread's number, votes, accesses by address, and arithmetic on pairs."""

from typing import Any

import triton.language as tl

from ...common.base import compile_time, gl, gluon_jit

try:
    from triton.experimental.gluon.language.nvidia import hopper
except ImportError:
    hopper = None

# Gluon renamed this after Triton 3.6.
block_barrier: Any = getattr(gl, "barrier", None) or getattr(gl, "thread_barrier", None)


@compile_time
def _constraints(types: tl.tuple_type) -> str:
    return ",".join(["=r"] + ["l" if kind.is_ptr() or kind.is_int64() else "r" for kind in types.types])


@gluon_jit
def ptx(text: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """Run PTX on scalars. $0 is an int32 result, if the text sets it; operands start at $1."""
    return gl.inline_asm_elementwise(text, _constraints(operands.type), operands, gl.int32, False, 1)


# A barrier that returns whether $1 is set in any thread. The vote shows ptxas that it is uniform.
_SYNC_ANY = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $1, 0;
    bar.red.or.pred set, 0, set;
    vote.sync.any.pred set, set, -1;
    selp.b32 $0, 1, 0, set;
}""")
WARP_ANY = tl.constexpr("""{
    .reg .pred set;
    setp.ne.b32 set, $1, 0;
    vote.sync.any.pred set, set, -1;
    selp.b32 $0, 1, 0, set;
}""")
# ptxas makes one instruction of this, but three of mad.wide.
_FURTHER = tl.constexpr("""{
    .reg .b32 low, high;
    mov.b64 {low, high}, $1;
    mad.lo.cc.u32 low, $2, $3, low;
    madc.hi.u32 high, $2, $3, high;
    mov.b64 $0, {low, high};
}""")
READ_FOUR_WORDS = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")


@gluon_jit
def thread_number() -> tl.tensor:
    """This scalar differs between threads."""
    return ptx("mov.u32 $0, %tid.x;", ())


@gluon_jit
def from_lane(value: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", (value, gl.to_tensor(lane)))


@gluon_jit
def first_lanes(value: tl.tensor) -> tl.tensor:
    """The first lane's `value`. That tells ptxas that a warp's lanes agree."""
    return from_lane(value, 0)


@gluon_jit
def in_any_lane(flag: tl.tensor) -> tl.tensor:
    """That too tells ptxas that they agree. Behind a branch that may diverge, it uses no uniform registers."""
    return ptx(WARP_ANY, (flag.to(gl.int32),)) != 0


@gluon_jit
def in_any_thread(flag: tl.tensor) -> tl.tensor:
    """Of the CTA, whose threads all meet here."""
    return ptx(_SYNC_ANY, (flag.to(gl.int32),)) != 0


@gluon_jit
def warp_number() -> tl.tensor:
    return first_lanes(thread_number() >> 5)


@compile_time
def _trade_text(direction: str, registers: int) -> str:
    return f"setmaxnreg.{direction}.sync.aligned.u32 {registers};"


@gluon_jit
def take_registers(COUNT: tl.constexpr) -> None:
    """Each thread of the warpgroup then has so many. It waits for another warpgroup to give them up."""
    ptx(_trade_text("inc", COUNT), ())


@gluon_jit
def give_up_registers(KEPT: tl.constexpr) -> None:
    ptx(_trade_text("dec", KEPT), ())


@gluon_jit
def further(at: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """An address so many strides of bytes on. Both are unsigned."""
    operands = at, gl.to_tensor(count), gl.to_tensor(stride)
    return gl.inline_asm_elementwise(_FURTHER, "=l,l,r,r", operands, gl.int64, True, 1).to(at.dtype, bitcast=True)


@gluon_jit
def read_word(address: tl.tensor) -> tl.tensor:
    """From shared memory, as are the following."""
    return ptx("ld.shared.b32 $0, [$1];", (address,))


@gluon_jit
def read_two_words(address: tl.tensor) -> tl.tuple:
    text: tl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(text, "=r,=r,r", [address], (gl.int32,) * 2, False, 1)


@gluon_jit
def read_four_words(address: tl.tensor) -> tl.tuple:
    return gl.inline_asm_elementwise(READ_FOUR_WORDS, "=r,=r,=r,=r,r", [address], (gl.int32,) * 4, False, 1)


@gluon_jit
def read_two_floats(address: tl.tensor) -> tl.tuple:
    first, second = read_two_words(address)
    return first.to(gl.float32, bitcast=True), second.to(gl.float32, bitcast=True)


@gluon_jit
def read_matrices(address: tl.tensor) -> tl.tuple:
    """Four of 8 by 16 bytes from shared memory. Each lane gives the address of a row, and gets a word of each."""
    text: tl.constexpr = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(text, "=r,=r,=r,=r,r", [address], (gl.int32,) * 4, False, 1)


@gluon_jit
def write_word(at: tl.tensor, word: tl.tensor) -> None:
    ptx("st.shared.b32 [$1], $2;", (at, word.to(gl.int32, bitcast=True)))


@gluon_jit
def write_four_words(at: tl.tensor, words: tl.tuple) -> None:
    operands = (at,)  # type: tuple
    for i in gl.static_range(4):
        operands += (words[i].to(gl.int32, bitcast=True),)
    ptx("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", operands)


@compile_time
def _store_text(is_global: bool, part: str) -> str:
    return f"""{{
        .reg .pred wanted;
        .reg .b16 low, high;
        mov.b32 {{low, high}}, $2;
        setp.ne.b32 wanted, $3, 0;
        @wanted st.{"global" if is_global else "shared"}{".b32 [$1], $2" if part == "both" else f".b16 [$1], {part}"};
    }}"""


@gluon_jit
def store_pair(at: tl.tensor, pair: tl.tensor, wanted: tl.tensor, PART: tl.constexpr) -> None:
    """Its "low" or "high" value, or "both", `at` a pointer or an address in shared memory."""
    ptx(_store_text(at.dtype.is_ptr(), PART), (at, pair, gl.cast(wanted, gl.int32)))


@gluon_jit
def shared_start() -> tl.tensor:
    """The address of the kernel's shared memory."""
    return ptx("mov.u32 $0, global_smem;", ())


@gluon_jit
def claim_shared_memory(BYTES: tl.constexpr) -> tl.tensor:
    """Its address. Gluon drops memory that only PTX uses, so the last eight bytes become a barrier."""
    memory = gl.allocate_shared_memory(gl.int64, [BYTES // 8, 1], hopper.mbarrier.MBarrierLayout())
    hopper.mbarrier.init(memory.index(BYTES // 8 - 1), 1)
    return shared_start()


@gluon_jit
def to_pair(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    text: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon_jit
def pair_mul(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    text: tl.constexpr = "mul.rn.f16x2 $0, $1, $2;" if dtype == gl.float16 else "mul.rn.bf16x2 $0, $1, $2;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [x, y], gl.int32, True, 1)


@gluon_jit
def pair_fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    text: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(text, "=r,r,r,r", [x, y, z], gl.int32, True, 1)


@compile_time
def _larger_text(dtype: object, keeps_nan: bool) -> str:
    return f"max{'.NaN' * keeps_nan}.xorsign.abs.{'f16x2' if dtype == gl.float16 else 'bf16x2'} $0, $1, $2;"


@gluon_jit
def largest_of(pairs: tl.tuple, dtype: tl.constexpr, KEEPS_NAN: tl.constexpr) -> tl.tensor:
    """A pair of the largest magnitudes, with any signs."""
    if len(pairs) == 1:
        largest = pairs[0]
    else:
        HALF: tl.constexpr = len(pairs) // 2
        both = largest_of(pairs[:HALF], dtype, KEEPS_NAN), largest_of(pairs[HALF:], dtype, KEEPS_NAN)
        largest = gl.inline_asm_elementwise(_larger_text(dtype, KEEPS_NAN), "=r,r,r", both, gl.int32, True, 1)
    return largest


@gluon_jit
def pair_larger_magnitude(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return largest_of((x, y), gl.bfloat16, False)


@gluon_jit
def twice(pair: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """One half of `pair` in both. ptxas folds this into a multiply."""
    text: tl.constexpr = "{ .reg .b16 x, y; mov.b32 {x, y}, $1; mov.b32 $0, " + ("{y, y}; }" if HIGH else "{x, x}; }")
    return gl.inline_asm_elementwise(text, "=r,r", [pair], gl.int32, True, 1)


@gluon_jit
def unpair(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The two values of each pair, along a new last axis."""
    text: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = gl.inline_asm_elementwise(text, "=h,=h,r", [pairs], (gl.int16,) * 2, True, 1)
    return gl.join(low, high).to(dtype, bitcast=True)


@gluon_jit
def scale_pair(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127) twice over. Byte 0 gives a denormal, and 255 infinity."""
    return gl.maximum(byte * 0x00800080, 0x00400040)


@gluon_jit
def permute_bytes(x: tl.tensor, y: tl.tensor, picks: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [x, y, picks], gl.int32, True, 1)
