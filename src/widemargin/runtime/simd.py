"""SIMD vectors as a Numba type, for the loops that LLVM does not vectorise well by itself.

A `SimdVector` holds one or more registers of float32 or float64. It supports the arithmetic
operators, which broadcast a scalar operand. The generated LLVM IR is portable: only the register
size depends on the machine. Loads and stores take a contiguous array and a flat index.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from widemargin.runtime.numba_internals import emit_bounds_check

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()

REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
HAS_FAST_PAIR_PRODUCTS = "+avx2" in _FEATURES  # on ARM they cost more than float32 products
CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


class SimdVector(types.Type):
    def __init__(self, dtype: Any, register_count: int = 1) -> None:
        self.dtype = dtype
        self.lane_count = register_count * REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"SimdVector({dtype}, {self.lane_count})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _emit_select(comparison: str, builder: Any, left: Any, right: Any, *choices: Any) -> Any:
    """Select between two `choices` by `left <comparison> right`. They default to the operands."""
    return builder.select(builder.fcmp_ordered(comparison, left, right), *choices or (left, right))


def _emit_llvm_call(name: str, builder: Any, x: Any) -> Any:
    """Call the LLVM intrinsic `name` on one vector."""
    symbol = f"llvm.{name}.v{x.type.count}{x.type.element.intrinsic_name}"
    function = builder.module.declare_intrinsic(symbol, fnty=ir.FunctionType(x.type, [x.type]))
    return builder.call(function, [x])


def _define_elementwise(emit: Callable[..., Any], *operand_types: Any) -> Any:
    """Return the signature and code generator of `emit`, with its scalar operands broadcast."""
    vector = next(operand for operand in operand_types if isinstance(operand, SimdVector))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def to_vector(value: Any, value_type: Any) -> Any:
            if isinstance(value_type, SimdVector):
                return value
            scalar = context.cast(builder, value, value_type, vector.dtype)
            first = builder.insert_element(context.get_value_type(vector)(None), scalar, _INT32(0))
            return _emit_shuffle(builder, first, first, [0] * vector.lane_count)

        return emit(builder, *map(to_vector, values, signature.args))

    return vector(*operand_types), generate_code


def _define_reduction(emit: Callable[..., Any], vector: SimdVector) -> Any:
    """Return the signature and code generator of a pairwise reduction with `emit`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x = values[0]
        while half := x.type.count // 2:
            low, high = (_emit_shuffle(builder, x, x, [*range(k, k + half)]) for k in (0, half))
            x = emit(builder, low, high)
        return builder.extract_element(x, _INT32(0))

    return vector.dtype(vector), generate_code


@intrinsic
def broadcast(_: Any, like: Any, value: Any) -> Any:
    """Return a vector of the same type as `like`, with `value` in every lane."""
    return _define_elementwise(lambda builder, like, value: value, like, value)


@intrinsic
def select_if_greater(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `np.where(left > right, if_true, if_false)`."""
    return _define_elementwise(partial(_emit_select, ">"), left, right, if_true, if_false)


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the elementwise maximum, or `right` where either operand is NaN."""
    return _define_elementwise(partial(_emit_select, ">"), left, right)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """Return the elementwise minimum, or `right` where either operand is NaN."""
    return _define_elementwise(partial(_emit_select, "<"), left, right)


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    return _define_elementwise(partial(_emit_llvm_call, "fabs"), vector)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return _define_elementwise(partial(_emit_llvm_call, "sqrt"), vector)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _define_reduction(partial(_emit_select, ">"), vector)


@intrinsic
def reduce_add(_: Any, vector: Any) -> Any:
    return _define_reduction(ir.IRBuilder.fadd, vector)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """Return 2 ** x to a few ulps, for x within the dtype's exponent range.

    With x = n + f for an integer n, a polynomial gives 2 ** f, and n is added to its exponent bits.
    """
    mantissa_bits, degree = (23, 5) if vector.dtype.bitwidth == 32 else (52, 10)
    coefficients = _fit_exp2_polynomial(degree)
    integer_type = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lane_count)

    def emit(builder: Any, x: Any) -> Any:
        rounding_bias = x.type(1.5 * 2.0**mantissa_bits)  # adding it leaves n in the lowest bits
        biased = builder.fadd(x, rounding_bias)
        fraction = builder.fsub(x, builder.fsub(biased, rounding_bias))
        power = x.type(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            power = builder.fmul(power, fraction, flags=["contract"])
            power = builder.fadd(power, x.type(coefficient), flags=["contract"])
        exponent = builder.shl(builder.bitcast(biased, integer_type), integer_type(mantissa_bits))
        return builder.bitcast(builder.add(builder.bitcast(power, integer_type), exponent), x.type)

    return _define_elementwise(emit, vector)


def _fit_exp2_polynomial(degree: int) -> list[float]:
    """Return the coefficients of a polynomial near 2 ** x on [-1/2, 1/2] that is exact at 0."""
    nodes = np.polynomial.chebyshev.chebpts1(64) / 2
    slopes = np.expm1(nodes * np.log(2)) / nodes
    return [1.0, *np.polynomial.polynomial.polyfit(nodes, slopes, degree - 1, w=nodes).tolist()]


@intrinsic
def round_log2(_: Any, vector: Any) -> Any:
    """Return the integer nearest to log2(x), for positive x."""
    bits = vector.dtype.bitwidth
    sqrt_half_bits = int(np.array(0.5**0.5, f"f{bits // 8}").view(f"i{bits // 8}"))
    integer_type = ir.VectorType(ir.IntType(bits), vector.lane_count)

    def emit(builder: Any, x: Any) -> Any:
        shifted = builder.sub(builder.bitcast(x, integer_type), integer_type(sqrt_half_bits))
        return builder.sitofp(builder.ashr(shifted, integer_type(23 if bits == 32 else 52)), x.type)

    return _define_elementwise(emit, vector)


@intrinsic
def add_pair_products(_: Any, total: Any, left: Any, right: Any) -> Any:
    """Add the dot product of two pairs of int16 to an int32, in each 32-bit lane.

    All four are bit patterns in float32 lanes. On x86 this is vpdpwssd, or pmaddwd and an add.
    """

    def emit(builder: Any, total: Any, left: Any, right: Any) -> Any:
        count = 2 * total.type.count
        halves, words = ir.VectorType(ir.IntType(16), count), ir.VectorType(_INT32, count)
        terms = builder.mul(
            *(builder.sext(builder.bitcast(x, halves), words) for x in (left, right))
        )
        sums = builder.add(
            *(_emit_shuffle(builder, terms, terms, [*range(k, count, 2)]) for k in (0, 1))
        )
        return builder.bitcast(builder.add(builder.bitcast(total, sums.type), sums), total.type)

    return _define_elementwise(emit, total, left, right)


@intrinsic
def convert_int32_bits(_: Any, vector: Any) -> Any:
    """Return the value of the int32 whose bit pattern each float32 lane holds."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.sitofp(builder.bitcast(x, ir.VectorType(_INT32, x.type.count)), x.type)

    return _define_elementwise(emit, vector)


def _register_operator(operation: Any, instruction: str) -> None:
    """Type and lower an operator directly: an `overload` would compile a function for each use."""
    emit = partial(getattr(ir.IRBuilder, instruction), flags=["contract"])

    def infer_type(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, SimdVector)), None)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _define_elementwise(emit, *signature.args)[1](context, builder, signature, values)

    type_callable(operation)(lambda context: infer_type)
    for operand_types in product([SimdVector, types.Number], repeat=2):
        if SimdVector in operand_types:
            lower_builtin(operation, *operand_types)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: SimdVector
) -> Any:
    """Return a pointer to the `vector` that starts at a flat `index` of `array`."""
    array = context.make_array(array_type)(context, builder, array)
    for lane in (0, vector.lane_count - 1):
        emit_bounds_check(context, builder, builder.add(index, index.type(lane)), array.nitems)
    pointer_type = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(array.data, [index]), pointer_type)


def _define_load(vector: SimdVector, array: Any, *other_types: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _emit_pointer(context, builder, array, values[0], values[1], vector)
        return builder.load(pointer, align=1)

    return vector(array, types.intp, *other_types), generate_code


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load one register from `array`, starting at the flat `index`."""
    return _define_load(SimdVector(array.dtype), array)


@intrinsic
def load_registers(_: Any, array: Any, index: Any, registers: Any) -> Any:
    """Load `len(registers)` registers. It is a tuple, whose length is a compile-time constant."""
    return _define_load(SimdVector(array.dtype, len(registers)), array, registers)


@intrinsic
def load_line(_: Any, array: Any, index: Any) -> Any:
    """Load `CACHE_LINE_BYTES` from `array`, in as many registers as that takes."""
    return _define_load(SimdVector(array.dtype, CACHE_LINE_BYTES // REGISTER_BYTES), array)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in an `array` of the same dtype, starting at the flat `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _emit_pointer(context, builder, array, values[0], values[1], vector)
        builder.store(values[2], pointer, align=1)

    signature = types.void(array, types.intp, vector)
    return (signature, generate_code) if array.dtype == vector.dtype else None


@intrinsic
def get_itemsize(_: Any, array: Any) -> Any:
    """Return `array.itemsize` as a compile-time constant, so that dividing by it is a shift."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant(types.intp, array.dtype.bitwidth // 8)

    return types.intp(array), generate_code


@intrinsic
def get_tiny(_: Any, vector: Any) -> Any:
    """Return the smallest normal number of the vector's dtype. `np.finfo` is slow to compile."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant(vector.dtype, float(np.finfo(vector.dtype.name).tiny))

    return vector.dtype(vector), generate_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line at a flat `index`, which may be past the end of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        # The arguments select a read, into the L1 cache, of data.
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.intp), generate_code


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically add 1 to the integer `counter[0]`, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw(
            "add", pointer, context.get_constant(counter.dtype, 1), "monotonic"
        )

    return counter.dtype(counter), generate_code


@intrinsic
def transpose(
    _: Any, source: Any, start: Any, stride: Any, rows: Any, out: Any, out_start: Any, step: Any
) -> Any:
    """Transpose a square block, whose side is the lane count of one register.

    Its row i is loaded from `source` at `start + rows[i] * stride`, and its column k is stored in
    `out` at `out_start + k * step`.
    """
    vector = SimdVector(source.dtype)
    lane_count = vector.lane_count
    half = lane_count // 2
    low_lanes = [k // 2 + k % 2 * lane_count for k in range(lane_count)]

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def emit_row_pointer(array_type: Any, arguments: Any, row: Any) -> Any:
            array, base, scale = arguments
            index = builder.add(base, builder.mul(row, scale))
            return _emit_pointer(context, builder, array_type, array, index, vector)

        row_data = context.make_array(rows)(context, builder, values[3]).data
        index_type = values[1].type
        block = []
        for i in range(lane_count):
            row = builder.zext(builder.load(builder.gep(row_data, [index_type(i)])), index_type)
            block.append(builder.load(emit_row_pointer(source, values[:3], row), align=1))
        for _ in range(half.bit_length()):  # each pass interleaves the block's two halves
            block = [
                _emit_shuffle(builder, block[i], block[i + half], [k + shift for k in low_lanes])
                for i in range(half)
                for shift in (0, half)
            ]
        for k, register in enumerate(block):
            builder.store(register, emit_row_pointer(out, values[4:], index_type(k)), align=1)

    intp = types.intp
    return types.void(source, intp, intp, rows, out, intp, intp), generate_code
