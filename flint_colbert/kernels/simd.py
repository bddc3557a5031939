"""Vector registers for Numba, as LLVM vector types. LLVM lowers them to whatever the CPU has.

Only `dot4` and `weighed` name instructions, and each has a portable form with the same result.
Pointers are unchecked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_I32 = ir.IntType(32)
_EXP2_CUBIC = 0.05508954, 0.24261005, 0.69327665, 0.99992859  # a fit from -0.5 to 0.5, highest power first


def cpu_features() -> set[str]:
    """The features that Numba compiles for; its cache of compiled kernels is keyed by them too."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return {name[1:] for name in features.split(",") if name.startswith("+")}


_FEATURES = cpu_features()
_VNNI = bool(_FEATURES & {"avx512vnni", "avxvnni"})
# 32-bit lanes in two registers. Four rows of them are the eight accumulators that keep two multipliers busy.
LANES = 32 if "avx512f" in _FEATURES else 16 if _FEATURES & {"avx", "neon"} else 8
WIDE = 32  # lanes for a long chain of steps: several registers' worth, so that their waits overlap


class Vector(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        self.element, self.count = element, count
        super().__init__(f"Vector({element}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.count))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _name(vector: Vector) -> str:
    return f"v{vector.count}{'f' if isinstance(vector.element, types.Float) else 'i'}{vector.element.bitwidth}"


def _shuffle(builder: Any, one: Any, other: Any, lanes: range | list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _address(context: Any, builder: Any, kind: Any, source: Any, offset: Any, value_type: Any) -> Any:
    """`source` is a pointer or a contiguous array; `offset` counts its elements."""
    start = context.make_array(kind)(context, builder, source).data if isinstance(kind, types.Array) else source
    return builder.bitcast(builder.gep(start, [offset]), value_type.as_pointer())


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)
    return result(address, element), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), build


@intrinsic(prefer_literal=True)
def load(typing: Any, source: Any, offset: Any, count: Any) -> Any:
    result = Vector(source.dtype, count.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(result)
        return builder.load(_address(context, builder, source, args[0], args[1], kind), align=1)

    return result(source, types.int64, count), build


@intrinsic
def item(typing: Any, source: Any, offset: Any) -> Any:
    """One element. Unlike an address, this keeps `source` alive: Numba frees an array after its last use."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, source, args[0], args[1], context.get_value_type(source.dtype)))

    return source.dtype(source, types.int64), build


@intrinsic
def increase(typing: Any, source: Any, offset: Any, amount: Any) -> Any:
    """Add to an element atomically, in order with all other reads and writes. Returns what it was."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(source.dtype)
        element = _address(context, builder, source, args[0], args[1], kind)
        return builder.atomic_rmw("add", element, args[2], "seq_cst")

    return source.dtype(source, types.int64, source.dtype), build


@intrinsic
def give_way(typing: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""
    return types.int32(), lambda context, builder, signature, args: _call(builder, "sched_yield", _I32)


@intrinsic
def store(typing: Any, target: Any, offset: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, target, args[0], args[1], args[2].type), align=1)

    return (types.void(target, types.int64, vector), build) if target.dtype == vector.element else None


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, count: Any) -> Any:
    result = Vector(value, count.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(context.get_value_type(result), None), args[0], _I32(0))
        return _shuffle(builder, first, first, [0] * result.count)

    return result(value, count), build


@intrinsic
def join(typing: Any, one: Any, other: Any) -> Any:
    result = Vector(one.element, 2 * one.count)
    return result(one, one), lambda c, builder, _, args: _shuffle(builder, args[0], args[1], range(result.count))


@intrinsic
def fma(typing: Any, one: Any, other: Any, addend: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.{_name(one)}", args[0].type, *args)

    return one(one, one, one), build


def _binary(make: Callable[[Any, Vector, Any, Any], Any]) -> Any:
    def define(typing: Any, one: Any, other: Any) -> Any:
        return one(one, one), lambda context, builder, signature, args: make(builder, one, *args)

    define.__name__ = define.__qualname__ = make.__name__
    return intrinsic(define)


@_binary
def add(builder: Any, kind: Vector, one: Any, other: Any) -> Any:
    return builder.fadd(one, other) if isinstance(kind.element, types.Float) else builder.add(one, other)


@_binary
def multiply(builder: Any, kind: Vector, one: Any, other: Any) -> Any:
    return builder.fmul(one, other)


def _larger(builder: Any, kind: Vector, one: Any, other: Any) -> Any:
    """Of floats or of unsigned whole numbers."""
    compare = builder.fcmp_ordered if isinstance(kind.element, types.Float) else builder.icmp_unsigned
    return builder.select(compare(">", one, other), one, other)


maximum = _binary(_larger)


@_binary
def divide(builder: Any, kind: Vector, one: Any, other: Any) -> Any:
    return builder.fdiv(one, other)


def _fold(builder: Any, lanes: Any, join: Callable[[Any, Any], Any]) -> Any:
    while (count := lanes.type.count // 2) > 0:
        lanes = join(*(_shuffle(builder, lanes, lanes, range(start, start + count)) for start in (0, count)))
    return builder.extract_element(lanes, _I32(0))


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes: float32 for floats, int32 for unsigned bytes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector.element == types.float32:
            return _fold(builder, args[0], builder.fadd)
        wide = builder.zext(args[0], ir.VectorType(_I32, vector.count))
        return _call(builder, f"llvm.vector.reduce.add.v{vector.count}i32", _I32, wide)

    return (types.float32 if vector.element == types.float32 else types.int32)(vector), build


@intrinsic
def highest(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], lambda one, other: _larger(builder, vector, one, other))

    return vector.element(vector), build


@intrinsic
def exp2(typing: Any, vector: Any) -> Any:
    """Two to the power of each lane, within 0.01%. Powers are held between -60 and 60, so no product is subnormal."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, words = args[0].type, ir.VectorType(_I32, vector.count)
        low, high, rounder = (ir.Constant(floats, [value] * vector.count) for value in (-60.0, 60.0, 1.5 * 2**23))
        power = _larger(builder, vector, args[0], low)
        power = builder.select(builder.fcmp_ordered("<", power, high), power, high)
        whole = builder.fadd(power, rounder)  # its last bits are the nearest whole number
        rest = builder.fsub(power, builder.fsub(whole, rounder))
        value, *terms = (ir.Constant(floats, [term] * vector.count) for term in _EXP2_CUBIC)
        for term in terms:
            value = _call(builder, f"llvm.fmuladd.{_name(vector)}", floats, value, rest, term)
        exponent = builder.shl(builder.bitcast(whole, words), ir.Constant(words, [23] * vector.count))
        return builder.bitcast(builder.add(builder.bitcast(value, words), exponent), floats)

    return vector(vector), build


@intrinsic
def to_floats(typing: Any, vector: Any) -> Any:
    """int32 lanes by their value; uint16 lanes as the bits of float16."""
    result = Vector(types.float32, vector.count)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats = context.get_value_type(result)
        if vector.element == types.int32:
            return builder.sitofp(args[0], floats)
        if _FEATURES & {"f16c", "neon"}:
            return builder.fpext(builder.bitcast(args[0], ir.VectorType(ir.HalfType(), vector.count)), floats)
        # Without the instruction LLVM calls a library that Numba lacks. Move the bits, then fix the exponent.
        words = ir.VectorType(_I32, vector.count)
        moved = builder.shl(builder.sext(args[0], words), ir.Constant(words, [13] * vector.count))
        bits = builder.and_(moved, ir.Constant(words, [0x8FFFE000 - (1 << 32)] * vector.count))
        return builder.fmul(builder.bitcast(bits, floats), ir.Constant(floats, [2.0**112] * vector.count))

    return result(vector), build


@intrinsic
def to_bytes(typing: Any, vector: Any) -> Any:
    """Floats, truncated and clamped to 0..255."""
    result = Vector(types.uint8, vector.count)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_I32, vector.count)
        lanes = builder.fptosi(args[0], words)
        for function, bound in (("smax", 0), ("smin", 255)):
            limit = ir.Constant(words, [bound] * vector.count)
            lanes = _call(builder, f"llvm.{function}.v{vector.count}i32", words, lanes, limit)
        return builder.trunc(lanes, context.get_value_type(result))

    return result(vector), build


@intrinsic
def dot4(typing: Any, unsigned: Any, signed: Any, tallies: Any) -> Any:
    """Add to each int32 lane of `tallies` the dot product of that lane's four bytes in the other two.

    Only `weighed` can read a tally. `signed` must stay within 63 of zero, so that two products cannot saturate.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _by_register(builder, _dot4_vnni if _VNNI else _dot4_in_halves, args)

    return tallies(tallies, tallies, tallies), build


@intrinsic
def opposite(typing: Any, tallies: Any) -> Any:
    """The tallies that cancel these."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.neg(args[0] if _VNNI else _narrow(builder, args[0], 16)), args[0].type)

    return tallies(tallies), build


@intrinsic
def weighed(typing: Any, tallies: Any, weights: Any) -> Any:
    """Each tally as an int32, times a weight below 2 ** 15 that both halves of the lane of `weights` hold.

    Without VNNI a tally is two 16-bit sums that wrap around, one for each pair of bytes, which doubles the rate of
    products. It is exact if each of the two ends within 16 bits, which `byte_dots` sees to.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _VNNI:
            return _by_register(builder, _weighed_in_halves, args)
        return builder.mul(args[0], builder.lshr(args[1], ir.Constant(args[1].type, [16] * tallies.count)))

    return tallies(tallies, tallies), build


def _by_register(builder: Any, step: Callable[..., Any], vectors: Any) -> Any:
    width = 16 if "avx512vnni" in _FEATURES else 8 if "avx2" in _FEATURES else 4
    registers = [range(start, start + width) for start in range(0, vectors[0].type.count, width)]
    parts = [step(builder, *(_shuffle(builder, one, one, lanes) for one in vectors)) for lanes in registers]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [_shuffle(builder, one, other, range(2 * one.type.count)) for one, other in pairs]
    return parts[0]


def _narrow(builder: Any, words: Any, bits: int) -> Any:
    return builder.bitcast(words, ir.VectorType(ir.IntType(bits), words.type.count * 32 // bits))


def _pair_products(builder: Any, one: Any, other: Any, unsigned: bool = False) -> Any:
    """Neighbours' products, summed into lanes twice as wide. With `unsigned`, `one` is."""
    count, wide = one.type.count, ir.IntType(2 * one.type.element.width)
    if "avx2" in _FEATURES:
        name = "llvm.x86.avx2.pmadd.ub.sw" if unsigned else "llvm.x86.avx2.pmadd.wd"
        return _call(builder, name, ir.VectorType(wide, count // 2), one, other)
    lanes = ir.VectorType(wide, count)
    products = builder.mul((builder.zext if unsigned else builder.sext)(one, lanes), builder.sext(other, lanes))
    return builder.add(*(_shuffle(builder, products, products, range(n, count, 2)) for n in (0, 1)))


def _dot4_vnni(builder: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
    # LLVM 22 takes the operands as bytes, and upgrades this older spelling as it parses.
    return _call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, unsigned, signed)


def _dot4_in_halves(builder: Any, unsigned: Any, signed: Any, tallies: Any) -> Any:
    pairs = _pair_products(builder, _narrow(builder, unsigned, 8), _narrow(builder, signed, 8), unsigned=True)
    return builder.bitcast(builder.add(_narrow(builder, tallies, 16), pairs), tallies.type)


def _weighed_in_halves(builder: Any, tallies: Any, weights: Any) -> Any:
    return _pair_products(builder, _narrow(builder, tallies, 16), _narrow(builder, weights, 16))
