"""The report, as a real browser shows it."""

import html
import os
import re
import shutil
import subprocess

import matplotlib.image
import numpy as np
import pytest
from table_samples import call_without_warnings, fit_churn_model, fit_price_model

from widemargin.tables.fitting import fit_table

MARKUP = "<img src=x onerror=alert(1)><script>document.body.remove()</script>$\\frac{$"
SECTIONS = {"scores", "tuning", "importance", "certificate", "columns"}
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,2000"
)


def find_sections(page):
    return set(re.findall(r'<section id="(\w+)"', page))


@pytest.mark.parametrize(
    ("model", "task_sections"),
    [
        (fit_churn_model, {"confusion", "calibration", "thresholds"}),
        (fit_price_model, {"residuals"}),
    ],
)
def test_the_page_is_complete_and_self_contained(model, task_sections, tmp_path):
    model().report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert find_sections(page) == SECTIONS | task_sections
    assert f"<strong>{model().summary['scores']['score']:.3f}</strong>" in page
    assert "Rows are split at random, because no identifier repeats" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * (
        2 + ("thresholds" in task_sections)
    )


def test_a_browser_renders_the_page_and_escapes_user_text(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    x = np.random.default_rng(0).normal(size=30)
    table = {MARKUP: x, "</title>y": np.where(abs(x) > 0.6, MARKUP, "plain")}  # so the scores vary
    call_without_warnings(fit_table, table, "last").report(report := tmp_path / "report.html")

    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile, screenshot = tmp_path / "profile", tmp_path / "report.png"
    options = [f"--user-data-dir={profile}", f"--screenshot={screenshot}", "--dump-dom"]
    command = [browser, *FLAGS.split(), *as_root, *options, report.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout

    assert find_sections(dom) == SECTIONS | {"confusion", "calibration", "thresholds"}
    assert f"<td>{html.escape(MARKUP)}</td>" in dom
    assert "<script" not in dom
    assert dom.count("<img") == 3
    # The heat map is the only part with strong colours other than blue and amber.
    red, green, blue = matplotlib.image.imread(screenshot)[..., :3].transpose(2, 0, 1)
    assert np.count_nonzero((green > blue + 0.2) & (green > red - 0.15)) > 2000
