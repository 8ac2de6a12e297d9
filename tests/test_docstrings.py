"""Tests that the public docstrings match their signatures, and that their examples run."""

import doctest
import inspect
import re

import pytest
from numpydoc.docscrape import NumpyDocString
from samples import make_classification_data
from sklearn.base import BaseEstimator

import widemargin

MODULES = widemargin, widemargin.kernels, widemargin.inspection, widemargin.plot
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}
# Each method once, without those that are inherited from other libraries.
PUBLIC_METHODS = {
    method.__qualname__: method
    for public_class in filter(inspect.isclass, PUBLIC_OBJECTS.values())
    for name, method in inspect.getmembers(public_class)
    if (inspect.isfunction(method) or inspect.ismethod(method))
    and method.__module__.startswith("widemargin")
    and not name.startswith("_")
}
ESTIMATOR_CLASSES = [
    value
    for value in PUBLIC_OBJECTS.values()
    if inspect.isclass(value) and issubclass(value, BaseEstimator) and hasattr(value, "fit")
]


def parse_docstring(documented):
    return NumpyDocString(inspect.getdoc(documented) or "")


def get_entry_names(entries):
    return [name.strip("*\\ ") for entry in entries for name in entry.name.split(",")]


@pytest.mark.parametrize("name", PUBLIC_OBJECTS | PUBLIC_METHODS)
def test_docstring_matches_signature(name):
    documented = (PUBLIC_OBJECTS | PUBLIC_METHODS)[name]
    docstring = parse_docstring(documented)
    assert any(docstring["Summary"])
    assert not re.search(r"(?m)^\$\w+$|docs/\w+\.md", inspect.getdoc(documented))
    is_class = inspect.isclass(documented)
    if (
        is_class
        and not inspect.isfunction(documented.__init__)
        and issubclass(documented, Exception)
    ):
        return  # it inherits a built-in constructor
    signature = inspect.signature(documented)
    # A result class documents its fields as attributes.
    entries = docstring["Parameters"] or (docstring["Attributes"] if is_class else [])
    expected = [name for name in signature.parameters if name != "self" and name[0] != "_"]
    actual = get_entry_names(entries)
    if not docstring["Parameters"]:
        actual = [name for name in expected if name in actual]
    assert actual == expected
    assert all(entry.type and entry.desc for entry in entries)
    if not is_class and signature.return_annotation not in (None, "None"):
        assert docstring["Returns"] or docstring["Yields"]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_fitted_attributes_are_documented(estimator_class):
    model = estimator_class().fit(*make_classification_data(40))
    documented = get_entry_names(parse_docstring(estimator_class)["Attributes"])
    assert {name for name in vars(model) if name.endswith("_")} <= set(documented)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    if name.startswith("widemargin.plot"):
        pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC_OBJECTS[name]) or ""
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert test.examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0
