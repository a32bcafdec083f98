"""A Numba value type of 16 float32 lanes.

LLVM does not vectorise the short, data-dependent loops of splatting by itself. With this type the kernels say what is
a vector, and LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON. Wherever an operand is a plain number,
it stands for that number in every lane.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cbct_splat.jit import inline

WIDTH = 16
type Lanes = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(_I32, WIDTH)
_FLAGS = ("contract", "nsz")


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_type: Any) -> None:
        super().__init__(manager, front_type, _FLOATS)


def _call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _pick(builder: Any, first: Any, second: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


def _repeat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _I32(0))
    return _pick(builder, single, single, [0] * WIDTH)


def _vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _lanes else _repeat(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = zip(args, signature.args, strict=True)
        return emit(builder, *(_vector(context, builder, value, kind) for value, kind in operands))

    return generate


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda left, right: _lanes if _lanes in (left, right) else None)
    generate = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right, flags=_FLAGS))
    for operands in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(function, *operands)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, x: (_lanes(x), _lanewise(emit)))


def _builtin(name: str) -> Any:
    return _unary(lambda builder, x: _call(builder, f"llvm.{name}.v{WIDTH}f32", _FLOATS, x))


def _extreme(comparison: str) -> Any:
    generate = _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(comparison, x, y), x, y))
    return intrinsic(lambda typing, x, y: (_lanes(x, y), generate))


spread = _unary(lambda builder, x: x)
sqrt, floor, ceil, absolute = _builtin("sqrt"), _builtin("floor"), _builtin("ceil"), _builtin("fabs")
maximum, minimum = _extreme(">"), _extreme("<")  # both return the second operand where the first is NaN
count_from = _unary(lambda builder, x: builder.fadd(x, _FLOATS([float(k) for k in range(WIDTH)])))


@intrinsic
def if_above(typing: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where x > limit, `otherwise` in the rest."""
    generate = _lanewise(lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered(">", a, b), yes, no))
    return _lanes(x, limit, then, otherwise), generate


def _polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    value = _FLOATS(coefficients[0])
    for coefficient in coefficients[1:]:
        value = builder.fadd(builder.fmul(value, x, flags=_FLAGS), _FLOATS(coefficient), flags=_FLAGS)
    return value


@_unary
def exp2(builder: Any, x: Any) -> Any:
    """2^x for x from -126 to 126, to a relative 3e-6 and exact at whole numbers."""
    rounder = _FLOATS(1.5 * 2**23)  # adding it leaves round(x) in the low bits
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    power = _polynomial(builder, fraction, (0.009582853, 0.05590643, 0.24024099, 0.69312419, 1.0))
    exponent = builder.shl(builder.bitcast(shifted, _INTS), _INTS(23))
    return builder.bitcast(builder.add(builder.bitcast(power, _INTS), exponent), _FLOATS)


@_unary
def log2(builder: Any, x: Any) -> Any:
    """The base-2 logarithm of a positive, normal x."""
    bits = builder.bitcast(x, _INTS)
    exponent = builder.ashr(builder.sub(bits, _INTS(0x3F3504F3)), _INTS(23))  # leaves a mantissa within sqrt(2) of 1
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _INTS(23))), _FLOATS)
    s = builder.fdiv(builder.fsub(mantissa, _FLOATS(1.0)), builder.fadd(mantissa, _FLOATS(1.0)))
    series = _polynomial(builder, builder.fmul(s, s), tuple(2.8853900818 / odd for odd in (7, 5, 3, 1)))  # atanh
    return builder.fadd(builder.fmul(s, series), builder.sitofp(exponent, _FLOATS))


@intrinsic
def total(typing: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, width = args[0], WIDTH
        while width := width // 2:
            value = builder.fadd(*(_pick(builder, value, value, range(k, k + width)) for k in (0, width)))
        return builder.extract_element(value, _I32(0))

    return types.float32(x), generate


def _extreme_lane(name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = builder.fptosi(args[0], _INTS)
        return builder.sext(_call(builder, f"llvm.vector.reduce.{name}.v{WIDTH}i32", _I32, whole), _I64)

    return intrinsic(lambda typing, x: (types.int64(x), generate))


lowest, highest = _extreme_lane("smin"), _extreme_lane("smax")  # of lanes that hold whole numbers, as an integer


def _element(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """The address of array[index], and how many elements its row has from there on."""
    kind, index_kind = signature.args[:2]
    array = context.make_array(kind)(context, builder, args[0])
    if isinstance(index_kind, types.BaseTuple):
        parts = list(zip(cgutils.unpack_tuple(builder, args[1]), index_kind, strict=True))
    else:
        parts = [(args[1], index_kind)]
    index = [context.cast(builder, value, part, types.intp) for value, part in parts]
    address = cgutils.get_item_pointer(context, builder, kind, array, index)
    room = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return builder.bitcast(address, _FLOATS.as_pointer()), room


def _is_plain(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def peek(typing: Any, array: Any, index: Any) -> Any:
    """The 16 elements from array[index] on, with no check: for padded arrays."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_element(context, builder, signature, args)[0], align=4, typ=_FLOATS)

    return (_lanes(array, index), generate) if _is_plain(array) else None


@intrinsic
def poke(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the 16 elements from array[index] on, with no check: for padded arrays."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _element(context, builder, signature, args)[0], align=4)

    return (types.void(array, index, _lanes), generate) if _is_plain(array) else None


@inline
def load(array: Any, index: Any) -> Lanes:
    """Up to 16 elements from array[index] on. Lanes past the row's end repeat its last element."""
    room = array.shape[-1] - index[-1]
    if room >= WIDTH:
        return peek(array, index)
    return _peek_partly(array, index, spread(array[index[:-1] + (array.shape[-1] - 1,)]))  # noqa: RUF005


@inline
def store(array: Any, index: Any, value: Lanes) -> None:
    """Write from array[index] on, and stop at the row's end."""
    if array.shape[-1] - index[-1] >= WIDTH:
        poke(array, index, value)
    else:
        _poke_partly(array, index, value)


def _within(builder: Any, room: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(WIDTH))), _repeat(builder, builder.trunc(room, _I32)))


@intrinsic
def _peek_partly(typing: Any, array: Any, index: Any, rest: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, room = _element(context, builder, signature, args)
        return _call(
            builder, f"llvm.masked.load.v{WIDTH}f32.p0", _FLOATS, address, _I32(4), _within(builder, room), args[2]
        )

    return _lanes(array, index, _lanes), generate


@intrinsic
def _poke_partly(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, room = _element(context, builder, signature, args)
        _call(
            builder,
            f"llvm.masked.store.v{WIDTH}f32.p0",
            ir.VoidType(),
            args[2],
            address,
            _I32(4),
            _within(builder, room),
        )

    return types.void(array, index, _lanes), generate


@intrinsic
def gather_pairs(typing: Any, array: Any, row: Any, pitch: Any, column: Any) -> Any:
    """array.flat[i] and array.flat[i + 1] for each lane's i = row * pitch + column, all whole numbers. No check."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        step = _repeat(builder, builder.trunc(args[2], _I32))
        offsets = builder.add(builder.mul(builder.fptosi(args[1], _INTS), step), builder.fptosi(args[3], _INTS))
        pairs = ir.VectorType(_I64, WIDTH)(None)
        for k in range(WIDTH):
            address = builder.gep(data, [builder.zext(builder.extract_element(offsets, _I32(k)), _I64)])
            pair = builder.load(builder.bitcast(address, _I64.as_pointer()), align=4, typ=_I64)
            pairs = builder.insert_element(pairs, pair, _I32(k))
        floats = builder.bitcast(pairs, ir.VectorType(ir.FloatType(), 2 * WIDTH))
        halves = [_pick(builder, floats, floats, range(k, 2 * WIDTH, 2)) for k in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return (types.UniTuple(_lanes, 2)(array, _lanes, types.int64, _lanes), generate) if _is_plain(array) else None


@intrinsic
def lane(typing: Any, x: Any, number: Any) -> Any:
    return types.float32(_lanes, types.int64), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def shuffled(typing: Any, x: Any, places: Any) -> Any:
    """x[places], for whole numbers taken modulo 16. One instruction with AVX-512."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen, out = builder.and_(builder.fptosi(args[1], _INTS), _INTS(WIDTH - 1)), _FLOATS(None)
        for k in map(_I32, range(WIDTH)):
            out = builder.insert_element(out, builder.extract_element(args[0], builder.extract_element(chosen, k)), k)
        return out

    return _lanes(_lanes, _lanes), generate
