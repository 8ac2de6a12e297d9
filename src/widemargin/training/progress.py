"""The progress display of `verbose=True`: a bar in a terminal or notebook, and lines in a log."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from math import ceil, inf, log
from threading import RLock
from time import monotonic
from typing import Any, Self

from widemargin.solvers.problem import Settings

LINE_INTERVAL_SECONDS = 0.5
BAR_INTERVAL_SECONDS = 0.2  # also the delay before the bar first appears
BAR_WIDTH = 16
# SMO's violation stays near its first value for an unpredictable time, and then falls steadily.
# Its rate of progress is therefore measured from the last report below this fraction.
PLATEAU_FRACTION = 0.1
# An adaptive search's total is unknown, so this many further grid points are assumed.
ADAPTIVE_POINT_COUNT = 4


@dataclass
class SearchProgress:
    """The state of a grid search, which the search updates from any thread."""

    expected_count: int = 0  # of grid points
    mean_scores: list[float] = field(default_factory=list)  # of those that are finished
    current_params: Mapping[str, Any] = field(default_factory=dict)

    def format_best_score(self) -> str:
        best_score = max([-inf, *self.mean_scores])  # it skips NaN
        return f", best score {best_score:.4g}" if best_score > -inf else ""

    def format_status(self) -> str:
        grid_point = " ".join(
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.current_params.items()
        )
        return grid_point + self.format_best_score()


class Progress:
    """A `Settings.report_progress` function that writes to `sys.stderr`, from any thread.

    `measure` names the quantity that the solver compares with `tol`. The completed fraction is
    that of a search's grid points, or else of a fit's batches, or else of the logarithmic distance
    from the first residual to `tol`.
    """

    _first_residual: float
    _min_residual: float
    _batch_count: int

    def __init__(self, name: str, tol: float, measure: str = "violation") -> None:
        self._name = name
        self._tol = tol
        self._measure = measure
        self._lock = RLock()
        self._console = _create_console()
        self._start_time = monotonic()
        self._last_write_time = self._start_time if self._console else -inf
        self._has_bar = False
        self._search: SearchProgress | None = None
        self._start_phase()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._erase_bar()

    def __call__(self, iteration_count: int, residual: float) -> None:
        with self._lock:
            if self._tol < residual < inf:
                self._first_residual = self._first_residual or residual
                self._min_residual = min(self._min_residual, residual)
            is_single_batch = not self._search and self._batch_count == 1
            if is_single_batch and (fraction := self._estimate_fraction()) < PLATEAU_FRACTION:
                self._reference = monotonic(), fraction
            self._solver_status = self._format_solver_status(iteration_count, residual)
            self._refresh()

    def start_batches(self, batch_count: int) -> None:
        with self._lock:
            if not self._search:
                self._start_phase(batch_count)

    def finish_batch(self) -> None:
        with self._lock:
            self._finished_batch_count += 1
            if self._batch_count > 1:
                self._refresh()

    @contextmanager
    def show_search(self, search: SearchProgress) -> Iterator[None]:
        self._start_phase()
        self._search = search
        try:
            yield
        finally:
            self._search = None
            self._start_phase()
        summary = f"{len(search.mean_scores)} grid points{search.format_best_score()}"
        self._write_line("searched: ", summary)

    def report_completion(self, iteration_count: int, residual: float) -> None:
        self._write_line("done: ", self._format_solver_status(iteration_count, residual))

    def _start_phase(self, batch_count: int = 1) -> None:
        self._reference = monotonic(), 0.0  # the time and fraction from which the rate is measured
        self._batch_count = batch_count
        self._finished_batch_count = 0
        self._first_residual = 0.0
        self._min_residual = inf
        self._solver_status = "training"

    def _format_solver_status(self, iteration_count: int, residual: float) -> str:
        value = f"{self._measure} {max(residual, 0):.2g} (tol {self._tol:g})"
        return f"{iteration_count:,} steps, {value}"

    def _estimate_fraction(self) -> float:
        if self._search:
            return len(self._search.mean_scores) / max(self._search.expected_count, 1)
        if self._batch_count > 1:
            return self._finished_batch_count / self._batch_count
        if not self._first_residual:
            return 0.0
        return log(self._first_residual / self._min_residual, self._first_residual / self._tol)

    def _refresh(self) -> None:
        interval = BAR_INTERVAL_SECONDS if self._console else LINE_INTERVAL_SECONDS
        if monotonic() - self._last_write_time < interval:
            return
        status = self._search.format_status() if self._search else self._solver_status
        fraction = self._estimate_fraction()
        remaining = ""
        start_time, start_fraction = self._reference
        if start_fraction < fraction < 1:
            seconds = (monotonic() - start_time) * (1 - fraction) / (fraction - start_fraction)
            remaining = f"{timedelta(seconds=ceil(seconds))} left"
        if self._console:
            self._draw_bar(fraction, remaining, status)
        else:
            self._write_line("", f"{status}, about {remaining}" if remaining else status)

    def _draw_bar(self, fraction: float, remaining: str, status: str) -> None:
        """Redraw with a carriage return. `rich.live` needs a thread, and widgets in a notebook."""
        from rich.progress_bar import ProgressBar
        from rich.segment import Segments
        from rich.text import Text

        console = self._console
        bar = console.render(ProgressBar(1, fraction, BAR_WIDTH))
        with console.capture() as capture:
            console.print(Segments(bar), end="")
        line = Text.assemble(f"{self._name} ", Text.from_ansi(capture.get()))
        line.append(f" {remaining or f'{fraction:.0%}'}, {status}")
        line.truncate(console.width - 1, overflow="ellipsis", pad=True)
        with console.capture() as capture:
            console.print(line, end="")
        self._has_bar = True
        self._write(f"\r{capture.get()}")

    def _erase_bar(self) -> None:
        if self._has_bar:
            self._has_bar = False
            self._write(f"\r{' ' * (self._console.width - 1)}\r")

    def _write_line(self, prefix: str, status: str) -> None:
        self._erase_bar()
        self._write(f"[{self._name}] {prefix}{monotonic() - self._start_time:.1f} s, {status}\n")

    def _write(self, text: str) -> None:
        self._last_write_time = monotonic()
        print(text, end="", file=sys.stderr, flush=True)


def _create_console() -> Any:
    """Return a rich console that renders ANSI text, or None if `sys.stderr` is a log."""
    from rich.console import Console

    detected = Console(stderr=True)
    if not (detected.is_jupyter or detected.is_interactive):
        return None
    return Console(stderr=True, force_terminal=True, force_jupyter=False, width=detected.width)


def get_progress(settings: Settings) -> Progress | None:
    return progress if isinstance(progress := settings.report_progress, Progress) else None


def track_batches(settings: Settings, batch_count: int) -> Callable[[], None]:
    """Return the function to call after each of `batch_count` batches of about equal cost."""
    if not (progress := get_progress(settings)):
        return lambda: None
    progress.start_batches(batch_count)
    return progress.finish_batch


@contextmanager
def track_search(settings: Settings, is_adaptive: bool) -> Iterator[SearchProgress]:
    """Yield the state for a grid search to update. It is shown if the fit is verbose."""
    search = SearchProgress(ADAPTIVE_POINT_COUNT * is_adaptive)
    progress = get_progress(settings)
    with progress.show_search(search) if progress else nullcontext():
        yield search
