"""The elementwise functions that turn a tile of metric values into kernel values, in SIMD.

A standard kernel has one fixed function. Any other expression is translated to `Bytecode`, and each
instruction is one pass over tiles in the L1 cache. So a new kernel needs no new compilation.
"""

from collections import Counter
from itertools import count
from math import e, inf, log, log2, nan
from typing import Any, NamedTuple, Self

import numpy as np

from widemargin.kernels.expressions import Expression, MetricType, Number, Operation
from widemargin.kernels.standard import KernelType
from widemargin.runtime import simd
from widemargin.runtime.arrays import Floats, Indices, Matrix
from widemargin.runtime.jit import jit_inline
from widemargin.runtime.simd import get_itemsize, load_registers, select_if_greater, store

_REGISTERS = (0,) * 4  # processed together, to hide the latency of the polynomial in exp2
ELEMENTWISE_BYTES = len(_REGISTERS) * simd.REGISTER_BYTES

_OPCODES = "add multiply divide exp minimum maximum abs sqrt log tanh pow copy".split()  # noqa: SIM905
_ADD, _MULTIPLY, _DIVIDE, _EXP, _MINIMUM, _MAXIMUM, _ABS, _SQRT, _LOG, _TANH, _POW = range(11)
_POWER_KERNEL, _TANH_KERNEL, GAUSSIAN_KERNEL, _ = map(int, KernelType)
_LOG2_E = log2(e)
_LN_2 = log(2)
_ZERO_EXPONENT = 1e-20  # a minimum with exactly zero compiles to two instructions
# The factor from the value in a tile to the metric.
_METRIC_SCALES = {
    MetricType.SQUARED_DISTANCE: -2.0,
    MetricType.MANHATTAN: -1.0,
    MetricType.CHI_SQUARED: -1.0,
}


class _AffineOperand(NamedTuple):
    """`scale * tile + shift`. Instructions read operands in this form, so constants are free."""

    tile: int
    scale: float = 1.0
    shift: float = 0.0


type _Instruction = tuple[str, _AffineOperand, _AffineOperand]


class Bytecode(NamedTuple):
    """An expression as three-address code. Metric m starts in tile m, and the result in tile 0."""

    metric_types: Indices
    instructions: Indices  # rows of opcode, output tile, left tile, right tile
    constants: Matrix  # rows of left scale, left shift, right scale, right shift

    @classmethod
    def from_expression(cls, expression: Expression) -> Self:
        metrics = expression.find_metrics()
        instructions: list[_Instruction] = []
        translated: dict[Expression, _AffineOperand] = {
            metric: _AffineOperand(index, _METRIC_SCALES.get(metric.metric_type, 1.0))
            for index, metric in enumerate(metrics)
        }

        def translate_node(node: Expression) -> _AffineOperand:
            if isinstance(node, Number):
                return _AffineOperand(0, 0.0, node.value)
            if node not in translated:
                assert isinstance(node, Operation)
                a, b = translate_node(node.operands[0]), translate_node(node.operands[-1])
                translated[node] = emit_instruction(node.function, a, b)
            return translated[node]

        def emit_instruction(function: str, a: _AffineOperand, b: _AffineOperand) -> _AffineOperand:
            if function in ("add", "multiply") and not (a.scale and b.scale):  # constant folding
                (tile, scale, shift), constant = (a, b.shift) if a.scale else (b, a.shift)
                if function == "add":
                    return _AffineOperand(tile, scale, shift + constant)
                return _AffineOperand(tile, scale * constant, shift * constant)
            # A constant is read as zero times a tile, so it borrows the other operand's tile.
            b = b if b.scale else b._replace(tile=a.tile)
            instructions.append((function, a if a.scale else a._replace(tile=b.tile), b))
            return _AffineOperand(len(metrics) + len(instructions) - 1)

        result = translate_node(expression)
        if result != _AffineOperand(len(metrics) + len(instructions) - 1) or not instructions:
            instructions.append(("copy", result, result))
        return cls(
            np.array([metric.metric_type for metric in metrics], np.intp),
            _allocate_tiles(instructions, len(metrics)),
            np.array([(*a[1:], *b[1:]) for _, a, b in instructions]),
        )

    @property
    def tile_count(self) -> int:
        return max(len(self.metric_types), int(self.instructions[:, 1].max()) + 1)


def _allocate_tiles(instructions: list[_Instruction], metric_count: int) -> Indices:
    """Encode the instructions, assigning each result to the first tile that holds no live value."""
    remaining_reads = Counter(operand.tile for _, *operands in instructions for operand in operands)
    tiles = list(range(metric_count))  # of each value
    encoded = []
    for function, a, b in instructions:
        remaining_reads.subtract([a.tile, b.tile])
        live_tiles = {tile for value, tile in enumerate(tiles) if remaining_reads[value]}
        tiles.append(next(tile for tile in count() if tile not in live_tiles))
        encoded.append((_OPCODES.index(function), tiles[-1], tiles[a.tile], tiles[b.tile]))
    return np.array(encoded, np.intp)


@jit_inline
def apply_elementwise(kernel_type: int, degree: int, tile: Floats, start: int, size: int) -> None:
    """Apply 2 ** x, tanh(x) or x ** degree in place to `tile[start : start + size]`.

    `size` is rounded up to a multiple of `ELEMENTWISE_BYTES`, so `tile` needs that much padding.
    """
    indices = range(start, start + size, ELEMENTWISE_BYTES // get_itemsize(tile))
    # Half the dtype's exponent range: far below roundoff, and products cannot be subnormal.
    max_exponent = 63 if get_itemsize(tile) == 4 else 511
    if kernel_type >= GAUSSIAN_KERNEL:  # or Laplacian
        for i in indices:
            x = simd.maximum(load_registers(tile, i, _REGISTERS), -max_exponent)
            store(tile, i, simd.exp2(simd.minimum(x, _ZERO_EXPONENT)))
    elif kernel_type == _TANH_KERNEL:
        for i in indices:
            x = simd.maximum(load_registers(tile, i, _REGISTERS) * (2 * _LOG2_E), -max_exponent)
            store(tile, i, 1 - 2 / (simd.exp2(simd.minimum(x, max_exponent)) + 1))
    elif degree != 1:
        for i in indices:  # exponentiation by squaring
            x = load_registers(tile, i, _REGISTERS)
            power = simd.broadcast(x, 1)
            remaining_degree = degree
            while remaining_degree:
                power = power * x if remaining_degree & 1 else power
                x = x * x
                remaining_degree >>= 1
            store(tile, i, power)


@jit_inline
def run_bytecode(bytecode: Bytecode, tiles: Floats, stride: int, size: int) -> None:
    """Execute `bytecode` on the first `size` values of each tile. Tiles are `stride` apart."""
    _, instructions, constants = bytecode
    min_exponent, max_exponent = (-63, 127) if get_itemsize(tiles) == 4 else (-511, 1023)
    for k in range(len(instructions)):
        opcode = instructions[k, 0]
        out = instructions[k, 1] * stride
        left, right = instructions[k, 2] * stride, instructions[k, 3] * stride
        left_scale, left_shift = constants[k, 0], constants[k, 1]
        right_scale, right_shift = constants[k, 2], constants[k, 3]
        indices = range(0, size, ELEMENTWISE_BYTES // get_itemsize(tiles))
        if opcode == _EXP:
            for i in indices:
                a = load_registers(tiles, left + i, _REGISTERS)
                a = a * (left_scale * _LOG2_E) + left_shift * _LOG2_E
                power = simd.exp2(simd.maximum(a, min_exponent))
                store(tiles, out + i, select_if_greater(max_exponent, a, power, a * inf))
            continue
        for i in indices:
            a = load_registers(tiles, left + i, _REGISTERS) * left_scale + left_shift
            b = load_registers(tiles, right + i, _REGISTERS) * right_scale + right_shift
            if opcode == _ADD:
                a = a + b
            elif opcode == _MULTIPLY:
                a = a * b
            elif opcode == _DIVIDE:
                a = a / b
            elif opcode == _MINIMUM:
                a = simd.minimum(a, b)
            elif opcode == _MAXIMUM:
                a = simd.maximum(a, b)
            elif opcode == _ABS:
                a = simd.absolute(a)
            elif opcode == _SQRT:
                a = simd.sqrt(a)
            elif opcode == _LOG:
                a = _compute_log(a, max_exponent, 5 if get_itemsize(tiles) == 4 else 11)
            store(tiles, out + i, a)
        if opcode in (_TANH, _POW):
            kernel_type = _TANH_KERNEL if opcode == _TANH else _POWER_KERNEL
            apply_elementwise(kernel_type, int(right_shift), tiles, out, size)


@jit_inline
def _compute_log(x: Any, max_exponent: int, term_count: int) -> Any:
    """With x = m 2^n and m near 1, log(m) is the series of 2 atanh((m - 1) / (m + 1))."""
    n = simd.minimum(simd.maximum(simd.round_log2(x), 2 - max_exponent), max_exponent - 2)
    m = x * simd.exp2(0 - n)
    ratio = (m - 1) / (m + 1)
    series = simd.broadcast(x, 0)
    for term in range(term_count - 1, -1, -1):
        series = series * ratio * ratio + 2 / (2 * term + 1)
    outside_domain = select_if_greater(0, x, nan, x - inf)
    return select_if_greater(x, 0, n * _LN_2 + ratio * series, outside_domain)
