import dask.array as da
import pytest
from samples import make_classification_data

from widemargin import SVC, KernelRidge
from widemargin.inspection import compare
from widemargin.kernels import RBF

X, y = make_classification_data()


@pytest.mark.parametrize(
    "call",
    [
        lambda: SVC().fit(X, y, da.ones(len(y))),
        lambda: KernelRidge().fit(X, da.from_array(y)),
        lambda: RBF()(da.from_array(X)),
        lambda: compare(da.from_array(X), y),
    ],
)
def test_dask_collection_is_rejected_where_it_would_be_gathered(call):
    with pytest.raises(TypeError, match="Dask collection"):
        call()
