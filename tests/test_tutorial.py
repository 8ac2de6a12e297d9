"""Runs the tutorial. With REMAKE_IMAGES=1, its images replace those in docs/images."""

import os
import re
import sys
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

DOCS = Path(__file__).parents[1] / "docs"


def test_the_tutorial_outputs_match_its_comments_and_images(tmp_path, monkeypatch):
    page = (DOCS / "tutorial.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    expected_outputs = {
        number: claim[1]
        for number, line in enumerate(code.splitlines(), 1)
        if (claim := re.fullmatch(r" *print\(.*\)  # (.*)", line))
    }
    printed = {}

    def record_output(*values):
        printed[sys._getframe(1).f_lineno] = " ".join(map(str, values))

    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    with np.printoptions():
        exec(compile(code, "tutorial.md", "exec"), {"print": record_output})

    image_names = {path.name for path in tmp_path.glob("*.png")}
    if os.environ.get("REMAKE_IMAGES"):
        for name in image_names:  # a palette makes them smaller
            image = Image.open(name).convert("RGB")
            image.quantize(256, Image.Quantize.MEDIANCUT).save(
                DOCS / "images" / name, optimize=True
            )
    assert {number: printed[number] for number in expected_outputs} == expected_outputs
    assert image_names == set(re.findall(r"\(images/(.*?)\)", page))
    assert all((DOCS / "images" / name).exists() for name in image_names)
