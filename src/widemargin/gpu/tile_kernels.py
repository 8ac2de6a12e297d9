"""The Triton kernels that compute tiles of K in registers, and either sum them or store them.

`PROGRAM` is a compile-time tuple from `operands.compile_program`, so each formula gets fused code,
while its constants (such as gamma) are read at run time and cause no recompilation. An operand is
the tuple of tensors that `Operand.get_tensors` returns.
"""

import triton
import triton.language as tl

# A step's opcode is the index of its name here. Triton 3.6 takes no strings in a tuple.
STEP_NAMES = (
    *("dot", "dice", "squared_distance", "squared_difference", "manhattan", "chi_squared"),
    *("constant", "add", "multiply", "divide", "minimum", "maximum", "abs", "exp2", "log", "sqrt"),
)
DOT, DICE, SQUARED_DISTANCE, SQUARED_DIFFERENCE, MANHATTAN, CHI_SQUARED = map(
    tl.constexpr, range(6)
)
CONSTANT, ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, ABS, EXP2, LOG, SQRT = map(
    tl.constexpr, range(6, 16)
)
TILES_PER_SUM = tl.constexpr(8)  # are added in the working precision, and their sums in float64


@triton.jit
def _compute_dot_products(
    left: tl.tuple,
    right: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """In float32, each row is scaled and split as high + low in float16, for the tensor cores.
    Three products then give 22 significant bits, and the caller removes the scales."""
    dtype = left[3].dtype.element_ty
    total = tl.zeros((rows.shape[0], columns.shape[0]), dtype)
    for start in range(START, STOP, DEPTH):
        features = start + tl.arange(0, DEPTH)
        left_offsets = rows[:, None] * WIDTH + features[None, :]
        right_offsets = columns[None, :] * WIDTH + features[:, None]
        if dtype == tl.float64:
            x, z = tl.load(left[0] + left_offsets), tl.load(right[0] + right_offsets)
            total = tl.dot(x, z, total, out_dtype=tl.float64)
        else:
            x_high, z_high = tl.load(left[1] + left_offsets), tl.load(right[1] + right_offsets)
            total = tl.dot(tl.load(left[2] + left_offsets), z_high, total)
            total = tl.dot(x_high, tl.load(right[2] + right_offsets), total)
            total = tl.dot(x_high, z_high, total)
    return total


@triton.jit
def _sum_differences(
    left: tl.tuple,
    right: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    OPCODE: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    dtype = left[3].dtype.element_ty
    total = tl.zeros((rows.shape[0], columns.shape[0]), dtype)
    for feature in range(START, STOP):
        x = tl.load(left[0] + rows * WIDTH + feature).to(dtype)[:, None]
        z = tl.load(right[0] + columns * WIDTH + feature).to(dtype)[None, :]
        if OPCODE == MANHATTAN:
            total += tl.abs(x - z)
        elif OPCODE == CHI_SQUARED:
            total += (x - z) * ((x - z) / tl.where(x + z > 0, x + z, 1.0))
        else:
            total += (x - z) * (x - z)
    return total


@triton.jit
def _compute_metric(
    left: tl.tuple,
    right: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    OPCODE: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
    INDEX: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Metric `INDEX` of `COUNT` compares the operands' features from `START` to `STOP`."""
    if OPCODE >= SQUARED_DIFFERENCE:
        tile = _sum_differences(left, right, rows, columns, OPCODE, START, STOP, WIDTH)
    else:
        tile = _compute_dot_products(left, right, rows, columns, START, STOP, WIDTH, DEPTH)
        left_statistics = left[3] + 2 * (rows * COUNT + INDEX)
        right_statistics = right[3] + 2 * (columns * COUNT + INDEX)
        norms = tl.load(left_statistics)[:, None] + tl.load(right_statistics)[None, :]
        factor = tl.full((), 1.0 if OPCODE == DOT else 2.0, tile.dtype)
        if tile.dtype == tl.float32:
            tile *= tl.load(right_statistics + 1)[None, :]
            factor *= tl.load(left_statistics + 1)[:, None]
        tile *= factor
        if OPCODE == SQUARED_DISTANCE:
            tile = tl.maximum(norms - tile, 0.0)
        elif OPCODE == DICE:
            tile = tl.where(norms > 0, tile / tl.where(norms > 0, norms, 1.0), 1.0)
    return tile


@triton.jit
def _apply_function(OPCODE: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if OPCODE == ADD:
        result = a + b
    elif OPCODE == MULTIPLY:
        result = a * b
    elif OPCODE == DIVIDE:
        result = a / b
    elif OPCODE == MINIMUM:
        result = tl.minimum(a, b)
    elif OPCODE == MAXIMUM:
        result = tl.maximum(a, b)
    elif OPCODE == ABS:
        result = tl.abs(a)
    elif OPCODE == EXP2:
        result = tl.exp2(a)
    elif OPCODE == LOG:
        result = tl.log(a)
    else:
        tl.static_assert(OPCODE == SQRT)
        result = tl.sqrt(a)
    return result


@triton.jit
def _compute_tile(
    left: tl.tuple,
    right: tl.tuple,
    constants: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PROGRAM: tl.constexpr,
    METRIC_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return `K[rows, columns]`. The program's first `METRIC_COUNT` steps are its metrics."""
    values = ()  # type: tl.tuple
    for k in tl.static_range(len(PROGRAM)):
        if k < METRIC_COUNT:
            values += (
                _compute_metric(
                    left, right, rows, columns, PROGRAM[k][0], PROGRAM[k][1], PROGRAM[k][2],
                    k, METRIC_COUNT, WIDTH, DEPTH,
                ),
            )  # fmt: skip
        elif PROGRAM[k][0] == CONSTANT:
            values += (tl.load(constants + PROGRAM[k][1]).to(left[3].dtype.element_ty),)
        else:
            values += (
                _apply_function(PROGRAM[k][0], values[PROGRAM[k][1]], values[PROGRAM[k][2]]),
            )
    return values[len(PROGRAM) - 1]


@triton.jit
def _load_tile_indices(
    indices: tl.tensor,
    offsets: tl.tensor,
    group: tl.tensor,
    tile_index: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Return one tile's positions in a ragged list, its mask, and its entries."""
    positions = tl.load(offsets + group) + tile_index * SIZE + tl.arange(0, SIZE)
    mask = positions < tl.load(offsets + group + 1)
    return positions, mask, tl.load(indices + positions, mask, 0)


@triton.jit(do_not_specialize=["output_count", "row_count", "column_count", "row_tile_count"])
def multiply_tiles(
    out: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    constants: tl.tensor,
    row_indices: tl.tensor,
    row_offsets: tl.tensor,
    column_indices: tl.tensor,
    column_offsets: tl.tensor,
    weights: tl.tensor,
    output_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    row_tile_count: tl.tensor,
    PROGRAM: tl.constexpr,
    METRIC_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """`out[split, output, row]` = `K[row, columns] @ weights[output, columns]`, over one split of
    the columns of the row's group. The grid is (groups x row tiles, splits, output tiles)."""
    dtype = left[3].dtype.element_ty
    group = tl.program_id(0) // row_tile_count
    row_tile = tl.program_id(0) % row_tile_count
    if row_tile * TILE_ROWS >= tl.load(row_offsets + group + 1) - tl.load(row_offsets + group):
        return
    row_positions, row_mask, rows = _load_tile_indices(
        row_indices, row_offsets, group, row_tile, TILE_ROWS
    )
    outputs = (tl.program_id(2) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    group_start = tl.load(column_offsets + group)
    group_stop = tl.load(column_offsets + group + 1)
    split_size = TILE_COLUMNS * tl.cdiv(group_stop - group_start, TILE_COLUMNS * tl.num_programs(1))
    split_start = group_start + tl.program_id(1) * split_size
    split_stop = tl.minimum(split_start + split_size, group_stop)

    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float64)
    for sum_start in range(split_start, split_stop, TILES_PER_SUM * TILE_COLUMNS):
        sum_stop = tl.minimum(sum_start + TILES_PER_SUM * TILE_COLUMNS, split_stop)
        partial = tl.zeros((TILE_ROWS, TILE_COLUMNS if TILE_OUTPUTS == 1 else TILE_OUTPUTS), dtype)
        for start in range(sum_start, sum_stop, TILE_COLUMNS):
            positions = start + tl.arange(0, TILE_COLUMNS)
            mask = positions < sum_stop
            columns = tl.load(column_indices + positions, mask, 0)
            tile = _compute_tile(
                left, right, constants, rows, columns, PROGRAM, METRIC_COUNT, WIDTH, DEPTH
            )
            if TILE_OUTPUTS == 1:
                factors = tl.load(weights + tl.program_id(2) * column_count + positions, mask, 0.0)
                partial += tile * factors.to(dtype)[None, :]
            else:
                factors = tl.load(
                    weights + outputs[None, :] * column_count + positions[:, None],
                    (outputs < output_count)[None, :] & mask[:, None],
                    0.0,
                ).to(dtype)
                if dtype == tl.float64:
                    partial = tl.dot(tile, factors, partial, out_dtype=tl.float64)
                else:
                    partial = tl.dot(tile, factors, partial, input_precision="tf32x3")
        if TILE_OUTPUTS == 1:
            total += tl.sum(partial, 1, keep_dims=True).to(tl.float64)
        else:
            total += partial.to(tl.float64)
    out_rows = (tl.program_id(1) * output_count + outputs[None, :]) * row_count
    out_mask = row_mask[:, None] & (outputs < output_count)[None, :]
    tl.store(out + out_rows + row_positions[:, None], total, out_mask)


@triton.jit(do_not_specialize=["row_tile_count"])
def store_tiles(
    out: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    constants: tl.tensor,
    row_indices: tl.tensor,
    row_offsets: tl.tensor,
    column_indices: tl.tensor,
    column_offsets: tl.tensor,
    out_width: tl.tensor,
    row_tile_count: tl.tensor,
    PROGRAM: tl.constexpr,
    METRIC_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Write each group's `K[rows, columns].T` to `out`, padded with zeros to `out_width`.

    The grid is (groups x row tiles, column tiles).
    """
    group = tl.program_id(0) // row_tile_count
    row_tile = tl.program_id(0) % row_tile_count
    column_positions, column_mask, columns = _load_tile_indices(
        column_indices, column_offsets, group, tl.program_id(1), TILE_COLUMNS
    )
    if tl.max(column_mask.to(tl.int32), 0) == 0:
        return
    _, row_mask, rows = _load_tile_indices(row_indices, row_offsets, group, row_tile, TILE_ROWS)
    tile = _compute_tile(left, right, constants, rows, columns, PROGRAM, METRIC_COUNT, WIDTH, DEPTH)
    out_columns = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tl.store(
        out + column_positions[None, :] * out_width + out_columns[:, None],
        tl.where(row_mask[:, None], tile, 0.0),
        column_mask[None, :] & (out_columns < out_width)[:, None],
    )
