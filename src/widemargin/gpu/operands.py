"""A kernel's formula and its rows, in the form that the tile kernels read."""

from collections.abc import Sequence
from functools import cached_property
from math import e, log2
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from widemargin.gpu.tensors import upload_rows
from widemargin.gpu.tile_kernels import STEP_NAMES
from widemargin.kernels.expressions import Expression, Metric, MetricType, Number, Operation
from widemargin.runtime.arrays import Precision, Vector, compute_offsets
from widemargin.runtime.devices import to_host

SUMMED_METRICS = (MetricType.MANHATTAN, MetricType.CHI_SQUARED)  # the others are products
CENTERED_METRICS = (MetricType.SQUARED_DISTANCE, MetricType.MANHATTAN)
MEDIAN_SAMPLE_ROWS = 255
MAX_FLOAT16 = 2.0**14  # each row's largest entry, so that its low part stays a normal float16

# An opcode, and then a metric's range of features, a constant's index, or two operands' steps.
type Step = tuple[int, int, int]


class Layout(NamedTuple):
    """Where each metric's features are in an operand, and how they are shifted."""

    metrics: Sequence[Metric]
    feature_counts: list[int]
    centers: list[Tensor] | None  # None computes distances from differences of the raw rows

    @property
    def depth(self) -> int:
        """The features in one matrix instruction. Each metric's are padded to a multiple."""
        return 16 if max(self.feature_counts) <= 16 else 32

    @property
    def offsets(self) -> list[int]:
        return compute_offsets(
            -(-np.array(self.feature_counts) // self.depth) * self.depth
        ).tolist()


def transform_rows(metrics: Sequence[Metric], X: Any, rows: Tensor) -> list[Tensor]:
    """Return each metric's device rows. `rows` is `X` there. Transforms run on the host."""
    return [
        upload_rows(metric.transform_rows(to_host(X)), rows.device)
        if metric.transforms or (metric.metric_type == MetricType.CHI_SQUARED and rows.min() < 0)
        else rows
        for metric in metrics
    ]


def sample_median(table: Tensor) -> Tensor:
    """Return each column's median over evenly spaced rows."""
    return table[:: len(table) // MEDIAN_SAMPLE_ROWS + 1].median(0).values


def create_layout(metrics: Sequence[Metric], tables: list[Tensor]) -> Layout:
    """Center distances on a sample's median, which limits cancellation despite outliers."""
    centers = [
        sample_median(table)
        if metric.metric_type in CENTERED_METRICS and len(table)
        else table.new_zeros(table.shape[1])
        for metric, table in zip(metrics, tables, strict=True)
    ]
    return Layout(metrics, [table.shape[1] for table in tables], centers)


class Operand:
    """The rows or the columns of a Gram matrix, with all metrics' features side by side."""

    def __init__(self, layout: Layout, tables: list[Tensor]) -> None:
        self.layout = layout
        offsets = layout.offsets
        self._values = tables[0].new_zeros((len(tables[0]), offsets[-1]))
        self._sections = self._values.tensor_split(offsets[1:-1], dim=1)
        for index, (table, section) in enumerate(zip(tables, self._sections, strict=True)):
            center = layout.centers[index] if layout.centers else 0.0
            torch.sub(table, center, out=section[:, : table.shape[1]])
        #: `[row, metric]`: the squared norm, or for a summed metric the l1 norm.
        self.sizes = torch.stack(
            [
                section.norm(1, 1)
                if metric.metric_type in SUMMED_METRICS
                else section.square().sum(1)
                for metric, section in zip(layout.metrics, self._sections, strict=True)
            ],
            dim=1,
        )

    def get_tensors(self, precision: Precision) -> tuple[Tensor, ...]:
        """Return the values, their high and low float16 parts, and each row's (size, scale).

        The last tensor's dtype is the working precision. Float64 uses no parts and no scales.
        """
        return self._float32_tensors if precision is np.float32 else self._float64_tensors

    @cached_property
    def _float64_tensors(self) -> tuple[Tensor, ...]:
        return self._values, self._values, self._values, torch.stack([self.sizes] * 2, dim=2)

    @cached_property
    def _float32_tensors(self) -> tuple[Tensor, ...]:
        scales = [section.norm(torch.inf, 1) / MAX_FLOAT16 for section in self._sections]
        pairs = zip(self._sections, scales, strict=True)
        scaled = torch.cat(
            [(x / scale.clamp(1e-300)[:, None]).float() for x, scale in pairs], dim=1
        )
        high = scaled.half()
        statistics = torch.stack([self.sizes, torch.stack(scales, dim=1)], dim=2).float()
        return self._values, high, scaled.sub_(high).half(), statistics


def compile_program(formula: Expression, layout: Layout) -> tuple[tuple[Step, ...], Vector]:
    """Return the formula as steps in evaluation order, and the constants that they read."""
    steps: list[tuple[str, int, int]] = []
    for metric, start, count in zip(
        layout.metrics, layout.offsets, layout.feature_counts, strict=False
    ):
        is_exact = layout.centers is None and metric.metric_type == MetricType.SQUARED_DISTANCE
        steps.append(
            (
                "squared_difference" if is_exact else metric.metric_type.name.lower(),
                start,
                start + count,
            )
        )
    step_indices: dict[Expression, int] = {metric: k for k, metric in enumerate(layout.metrics)}
    constants: list[float] = []

    def visit(node: Expression) -> int:
        if isinstance(node, Number):  # never shared, so that the steps do not depend on the values
            steps.append(("constant", len(constants), 0))
            constants.append(node.value)
            return len(steps) - 1
        if node not in step_indices:
            assert isinstance(node, Operation)
            if node.function in ("exp", "tanh", "pow"):
                return visit(_expand_function(node))
            operands = [visit(operand) for operand in node.operands]
            steps.append((node.function, operands[0], operands[-1]))
            step_indices[node] = len(steps) - 1
        return step_indices[node]

    visit(formula)
    program = tuple((STEP_NAMES.index(name), a, b) for name, a, b in steps)
    return program, np.array([*constants, 0.0])


def _expand_function(node: Operation) -> Expression:
    """Rewrite exp, tanh or an integer power in terms of the device's fast instructions."""
    base = node.operands[0]
    if node.function == "exp":
        match base:
            case Operation("multiply", (operand, Number(factor))):  # usually -gamma
                return Operation("exp2", (operand * (factor * log2(e)),))
        return Operation("exp2", (base * log2(e),))
    if node.function == "tanh":
        return 1 - 2 / ((2 * base).exp() + 1)
    assert isinstance(node.operands[1], Number)
    half, is_odd = divmod(int(node.operands[1].value), 2)
    if not half:
        return 0 * base + 1
    square = base**half * base**half
    return square * base if is_odd else square
