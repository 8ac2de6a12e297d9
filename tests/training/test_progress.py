"""Tests of the progress display, with a clock that the tests advance."""

import builtins
import io
import re
import sys
from itertools import count

import pytest
from samples import make_classification_data

from widemargin import SVC
from widemargin.solvers.problem import Settings
from widemargin.training import progress as progress_module
from widemargin.training.progress import Progress, track_batches, track_search


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    """A list that holds the current time in seconds."""
    seconds = [0.0]
    monkeypatch.setattr(progress_module, "monotonic", lambda: seconds[0])
    return seconds


@pytest.fixture
def open_stderr(monkeypatch):
    """A function that replaces `sys.stderr` with that of a log, a terminal or a notebook."""

    def replace_stream(kind):
        for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "100")
        if kind == "notebook":
            shell = type("ZMQInteractiveShell", (), {})()
            monkeypatch.setattr(builtins, "get_ipython", lambda: shell, raising=False)
        monkeypatch.setattr(sys, "stderr", Terminal() if kind == "terminal" else io.StringIO())
        return sys.stderr

    return replace_stream


@pytest.mark.parametrize("kind", ["log", "terminal", "notebook"])
def test_search_shows_the_grid_point_best_score_and_remaining_time(kind, clock, open_stderr):
    stream = open_stderr(kind)
    with (
        Progress("SVCCV", 1e-3) as progress,
        track_search(Settings(report_progress=progress), is_adaptive=False) as search,
    ):
        search.expected_count += 8
        search.mean_scores += [float("nan"), 0.75]
        search.current_params = {"C": 8.0, "gamma": "scale"}
        clock[0] = 30
        progress(100, 1.0)
    text = stream.getvalue()
    assert "C=8 gamma=scale, best score 0.75" in text
    assert "0:01:30 left" in text
    assert ("━" in text) == ("\r" in text) == (kind != "log")
    assert text.count("\n") == (2 if kind == "log" else 1)
    assert text.endswith("[SVCCV] searched: 30.0 s, 2 grid points, best score 0.75\n")


def test_remaining_time_follows_the_residual_or_the_batches(clock, open_stderr):
    stream = open_stderr("log")
    progress = Progress("SVC", 1e-3)
    progress(0, 1.0)
    clock[0] = 50
    progress(400, 1.0)  # a plateau gives no estimate, and does not count in the rate
    clock[0] = 60
    progress(500, 0.09)  # over a third of the way, on a logarithmic scale
    finish_batch = track_batches(Settings(report_progress=progress), 4)
    clock[0] = 62
    finish_batch()
    assert re.findall(r"about (\S+) left", stream.getvalue()) == ["0:00:19", "0:00:06"]


def test_bar_fits_a_narrow_terminal_and_is_erased_after_an_error(clock, open_stderr, monkeypatch):
    stream = open_stderr("terminal")
    monkeypatch.setenv("COLUMNS", "30")
    progress = Progress("SVC", 1e-3)
    clock[0] = 1
    progress(0, 1.0)
    with pytest.raises(KeyboardInterrupt), progress:
        raise KeyboardInterrupt
    _, bar, blank, rest = re.sub(r"\x1b\[[\d;]*m", "", stream.getvalue()).split("\r")
    assert (len(bar), blank, rest) == (29, " " * 29, "")


def test_verbose_fit_draws_a_bar_and_ends_with_one_line(open_stderr, monkeypatch):
    stream = open_stderr("terminal")
    monkeypatch.setattr(progress_module, "monotonic", count().__next__)
    SVC(verbose=True).fit(*make_classification_data(5000, separation=0.3))
    *bars, last_line = stream.getvalue().split("\r")
    assert any("━" in bar and "left" in bar for bar in bars)
    assert last_line.startswith("[SVC] done:")
