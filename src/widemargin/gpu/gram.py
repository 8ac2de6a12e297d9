"""The Gram matrix of rows that are on a device. K itself never reaches device memory."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from widemargin.gpu.operands import (
    CENTERED_METRICS,
    Operand,
    compile_program,
    create_layout,
    sample_median,
    transform_rows,
)
from widemargin.gpu.tensors import (
    DeviceIndices,
    download,
    launch,
    translate_memory_errors,
    upload,
    upload_rows,
)
from widemargin.gpu.tile_kernels import multiply_tiles, store_tiles
from widemargin.gram.base import Gram, RaggedIndices
from widemargin.gram.error_bounds import compute_expression_bound, compute_metric_bound
from widemargin.gram.tiled import MAX_FLOAT32_ERROR, MAX_FLOAT32_MAGNITUDE, MAX_FLOAT64_ERROR
from widemargin.kernels.expressions import Expression, MetricType
from widemargin.kernels.inputs import make_overflow_error
from widemargin.kernels.pairwise import compute_diagonal_from_norms
from widemargin.runtime.arrays import Floats, Indices, Matrix, Precision, Vector
from widemargin.runtime.parallel import ThreadPool

# Rows, columns and warps of a tile. Float64 and long programs need more registers for each value.
LARGE_TILE, SMALL_TILE = (128, 64, 4), (64, 32, 4)
if triton.knobs.runtime.interpret:  # its time goes with the number of tiles, whatever their size
    LARGE_TILE = SMALL_TILE = (256, 256, 4)
MAX_LARGE_TILE_STEPS = 10
TILE_OUTPUTS = 16  # the least that a matrix instruction takes
MIN_PROGRAMS = 1024  # a product with fewer row tiles splits its columns, to occupy the device
MIN_SPLIT_COLUMNS = 256
MAX_LAUNCH_TERMS = 2e12  # kernel values times features; Ctrl-C is seen between launches
SUMMING_ULPS = 200  # of a term's weight and its sum within the working precision
SIZE_BINS = 2.0 ** np.arange(0, 64, 0.5)  # multiples of the median size, for the error bounds


class DeviceRows:
    """A feature matrix on a device, where it stays for every kernel that a search tries.

    `order` selects and permutes the rows of `X`. The working memory stays within `cache_bytes`.
    """

    @translate_memory_errors()
    def __init__(
        self, X: Any, device: str, cache_bytes: float, order: Indices | None = None
    ) -> None:
        self.device = torch.device(device)
        self.device_name = "torch:cpu" if device == "cpu" else device
        self.cache_bytes = cache_bytes
        self._X = X
        self._rows = upload_rows(X, self.device)
        self._order = slice(None) if order is None else upload(self.device, order)[0]
        self._operand: Operand | None = None

    @translate_memory_errors()
    def create_gram(self, formula: Expression) -> "DeviceGram":
        """Return the matrix of these rows with themselves."""
        metrics = formula.find_metrics()
        if self._operand is None or self._operand.layout.metrics != metrics:
            tables = self._transform_rows(metrics)
            self._operand = Operand(create_layout(metrics, tables), tables)
        gram = DeviceGram(formula, self._operand, self._operand, self.cache_bytes)
        if not gram.has_cancellation:
            return gram
        layout = self._operand.layout._replace(centers=None)
        operand = Operand(layout, self._transform_rows(metrics))
        return DeviceGram(formula, operand, operand, self.cache_bytes)

    def _transform_rows(self, metrics: Any) -> list[Tensor]:
        return [table[self._order] for table in transform_rows(metrics, self._X, self._rows)]


class DeviceGram(Gram):
    """`Gram`'s methods take and return host arrays, and those that end in `_on_device` tensors."""

    thread_safe = False  # one thread drives the device
    seconds_per_value = 1e-11  # nominal: so low that nothing is cached or stored

    def __init__(
        self, formula: Expression, left: Operand, right: Operand, cache_bytes: float
    ) -> None:
        self.device = right.sizes.device
        self.cache_bytes = cache_bytes
        self._formula = formula
        self._left, self._right = left, right
        self._layout = layout = right.layout
        program, self._host_constants = compile_program(formula, layout)
        (self._constants,) = upload(self.device, self._host_constants)
        self._program = program, len(layout.metrics), layout.offsets[-1], layout.depth
        self._roundoffs: dict[Precision, Tensor | None] = {}

    @translate_memory_errors()
    def with_rows(self, X: Any) -> "DeviceGram":
        """Return the matrix between the rows of `X`, wherever they are, and these columns."""
        tables = transform_rows(self._layout.metrics, X, upload_rows(X, self.device))
        return DeviceGram(
            self._formula, Operand(self._layout, tables), self._right, self.cache_bytes
        )

    def multiply_on_device(
        self, rows: DeviceIndices, columns: DeviceIndices, weights: Tensor, precision: Precision
    ) -> Tensor:
        """As `multiply`. One launch serves every group and every row of `weights`."""
        tile_rows, tile_columns, warp_count = self._get_tile_shape(precision)
        output_count, column_count = weights.shape
        row_count = len(rows.indices)
        max_columns = int(MAX_LAUNCH_TERMS / (row_count * self._program[2] + 1)) + MIN_SPLIT_COLUMNS
        if columns.max_size > max_columns:
            return self._multiply_in_parts(rows, columns, weights, precision, max_columns)
        tile_outputs = 1 if output_count == 1 else TILE_OUTPUTS
        row_tile_count = triton.cdiv(rows.max_size, tile_rows)
        split_count = 1 + min(
            MIN_PROGRAMS * tile_rows // (row_count + 1),
            columns.max_size // MIN_SPLIT_COLUMNS,
            int(self.cache_bytes / (32 * output_count * row_count + 1)),
        )
        out = weights.new_empty((split_count, output_count, row_count))
        group_count = len(rows.host_offsets) - 1
        launch(
            multiply_tiles,
            (group_count * row_tile_count, split_count, triton.cdiv(output_count, tile_outputs)),
            out,
            *self._get_tile_arguments(rows, columns, precision),
            weights.contiguous(),
            *(output_count, row_count, column_count, row_tile_count),
            *(*self._program, tile_rows, tile_columns, tile_outputs),
            num_warps=warp_count,
        )
        return out[0] if split_count == 1 else out.sum(0)

    def _multiply_in_parts(
        self,
        rows: DeviceIndices,
        columns: DeviceIndices,
        weights: Tensor,
        precision: Precision,
        max_columns: int,
    ) -> Tensor:
        """Each part takes every `part_count`th column, and waits for the previous part."""
        part_count = triton.cdiv(columns.max_size, max_columns)
        out = weights.new_zeros((len(weights), len(rows.indices)))
        for part in range(part_count):
            positions = torch.arange(part, len(columns.indices), part_count, device=self.device)
            out += self.multiply_on_device(
                rows, columns.take(positions), weights[:, positions], precision
            )
        return out

    def compute_block_on_device(
        self, rows: DeviceIndices, columns: DeviceIndices, width: int, precision: Precision
    ) -> Tensor:
        """As `compute_block`, for an `out` that is `width` wide."""
        tile_rows, tile_columns, warp_count = self._get_tile_shape(precision)
        arguments = self._get_tile_arguments(rows, columns, precision)
        out = arguments[0][-1].new_empty((len(columns.indices), width))
        row_tile_count = triton.cdiv(width, tile_rows)
        group_count = len(rows.host_offsets) - 1
        launch(
            store_tiles,
            (group_count * row_tile_count, triton.cdiv(columns.max_size, tile_columns)),
            out,
            *(*arguments, width, row_tile_count),
            *(*self._program, tile_rows, tile_columns),
            num_warps=warp_count,
        )
        return out

    def _get_tile_shape(self, precision: Precision) -> tuple[int, int, int]:
        is_simple = len(self._layout.metrics) == 1 and len(self._program[0]) <= MAX_LARGE_TILE_STEPS
        return LARGE_TILE if is_simple and precision is np.float32 else SMALL_TILE

    def _get_tile_arguments(
        self, rows: DeviceIndices, columns: DeviceIndices, precision: Precision
    ) -> tuple[Any, ...]:
        operands = self._left.get_tensors(precision), self._right.get_tensors(precision)
        return *operands, self._constants, *rows[:2], *columns[:2]

    @translate_memory_errors()
    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        thread_pool.raise_if_cancelled()
        (device_weights,) = upload(self.device, np.asarray(weights, np.float64))
        out = self.multiply_on_device(
            *self._upload_indices(rows, columns), device_weights, precision
        )
        return download_finite(out)

    @translate_memory_errors()
    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        thread_pool.raise_if_cancelled()
        indices = self._upload_indices(rows, columns)
        block = self.compute_block_on_device(*indices, out.shape[1], out.dtype.type)
        out[: len(block)] = download_finite(block)

    def _upload_indices(
        self, rows: RaggedIndices, columns: RaggedIndices
    ) -> tuple[DeviceIndices, DeviceIndices]:
        return DeviceIndices.from_host(rows, self.device), DeviceIndices.from_host(
            columns, self.device
        )

    def compute_diagonal(self) -> Vector:
        return self._diagonal

    @cached_property
    def _diagonal(self) -> Vector:
        metrics = self._layout.metrics
        # Only a dot product's diagonal depends on the row, so one row often stands for all.
        is_constant = all(metric.metric_type != MetricType.DOT for metric in metrics)
        (sizes,) = download(self._left.sizes[: 1 if is_constant else None].T)
        diagonal = compute_diagonal_from_norms(
            self._formula, dict(zip(metrics, sizes, strict=True))
        )
        return np.broadcast_to(diagonal, len(self._left.sizes))

    @property
    def has_cancellation(self) -> bool:
        """Whether some rows are so far from the center that their distances lose digits."""
        if not any(metric.metric_type in CENTERED_METRICS for metric in self._layout.metrics):
            return False
        return not self._is_accurate(np.float64, MAX_FLOAT64_ERROR)

    @cached_property
    def supports_float32(self) -> bool:  # type: ignore[override]
        magnitudes = abs(np.append(self._host_constants, self._max_diagonal))
        in_range = (magnitudes == 0) | (
            magnitudes.clip(1 / MAX_FLOAT32_MAGNITUDE, MAX_FLOAT32_MAGNITUDE) == magnitudes
        )
        is_centered = self._layout.centers is not None
        return is_centered and in_range.all() and self._is_accurate(np.float32, MAX_FLOAT32_ERROR)

    @cached_property
    def _max_diagonal(self) -> float:
        return float(abs(self._diagonal).max(initial=0))

    def _is_accurate(self, precision: Precision, relative_error: float) -> bool:
        roundoff = self.estimate_roundoff_on_device(precision)
        return roundoff is not None and bool(
            (roundoff <= relative_error * self._max_diagonal).all()
        )

    def estimate_roundoff(self, precision: Precision) -> Vector | None:
        roundoff = self.estimate_roundoff_on_device(precision)
        return None if roundoff is None else download(roundoff)[0]

    def estimate_roundoff_on_device(self, precision: Precision) -> Tensor | None:
        """As `estimate_roundoff`."""
        if precision not in self._roundoffs:
            self._roundoffs[precision] = self._compute_roundoff(precision)
        return self._roundoffs[precision]

    def _compute_roundoff(self, precision: Precision) -> Tensor | None:
        """The bound grows with a row's size, so the host evaluates it only at `SIZE_BINS`."""
        left, right = self._left.sizes, self._right.sizes
        if not (len(left) and len(right)):
            return None
        min_sizes = torch.minimum(*(x.where(x > 0, torch.inf).amin(0) for x in (left, right)))
        unit_sizes = torch.maximum(sample_median(left), left.amax(0) / SIZE_BINS[-2]).clamp(1e-300)
        bins = (
            (2 * (left / unit_sizes).amax(1).log2())
            .ceil()
            .clamp(0, len(SIZE_BINS) - 1)
            .nan_to_num()
            .long()
        )
        *statistics, max_bin = download(unit_sizes, min_sizes, right.amax(0), bins.max())
        # The tensor cores truncate, and add three products for each feature.
        term_count = 4 * max(self._layout.feature_counts) + 16
        is_exact = self._layout.centers is None
        bounds: dict[Expression, Any] = {}
        with np.errstate(all="ignore"):
            for metric, unit, min_size, max_size in zip(
                self._layout.metrics, *statistics, strict=True
            ):
                sizes = unit * SIZE_BINS[: max_bin + 1]
                if metric.metric_type == MetricType.DICE:  # its error is largest for small rows
                    sizes = np.minimum(sizes, min_size)
                bounds[metric] = compute_metric_bound(
                    metric.metric_type, sizes, np.array([max_size]), term_count, precision, is_exact
                )
            bound = compute_expression_bound(self._formula, bounds, precision)
            errors = bound.error + SUMMING_ULPS * float(np.finfo(precision).eps) / 2 * bound.size
        if not np.isfinite(errors).all():
            return None
        return upload(self.device, errors + np.zeros(max_bin + 1))[0][bins]


def download_finite(values: Tensor) -> Any:
    """Copy kernel values or their sums to the host, and raise if the kernel overflowed."""
    host_values, is_finite = download(values, values.isfinite().all())
    if not is_finite:
        raise make_overflow_error()
    return host_values
