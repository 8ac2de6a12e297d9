import sys

import pytest

import widemargin


def test_missing_onnxruntime_raises_an_error_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"onnxruntime cannot be imported\. Run: pip") as caught:
        widemargin.to_onnx(widemargin.SVC())
    assert ("under Python 3.14" in str(caught.value)) == (sys.version_info >= (3, 15))
