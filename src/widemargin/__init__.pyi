# The public names. `__init__.py` reads this file to import each of them on first use.
from . import inspection as inspection
from . import kernels as kernels
from . import plot as plot
from .compression.model import compress as compress
from .estimators.classifiers import SVC as SVC
from .estimators.classifiers import NotSeparableError as NotSeparableError
from .estimators.classifiers import NuSVC as NuSVC
from .estimators.l1_bound import l1_min_c as l1_min_c
from .estimators.linear import LinearSVC as LinearSVC
from .estimators.linear import LinearSVR as LinearSVR
from .estimators.neighbors import KernelNeighborsClassifier as KernelNeighborsClassifier
from .estimators.outliers import SVDD as SVDD
from .estimators.outliers import OneClassSVM as OneClassSVM
from .estimators.regressors import SVR as SVR
from .estimators.regressors import NuSVR as NuSVR
from .estimators.regressors import QuantileSVR as QuantileSVR
from .estimators.ridge import KernelRidge as KernelRidge
from .estimators.scaling import ARDScaler as ARDScaler
from .estimators.search import SVCCV as SVCCV
from .estimators.search import SVRCV as SVRCV
from .formats.libsvm.data import read_libsvm as read_libsvm
from .formats.libsvm.model import load_libsvm as load_libsvm
from .formats.libsvm.model import save_libsvm as save_libsvm
from .formats.model_file import load as load
from .formats.model_file import save as save
from .formats.onnx import to_onnx as to_onnx
from .formats.sklearn import from_sklearn as from_sklearn
from .formats.sklearn import to_sklearn as to_sklearn
from .patch import patch_sklearn as patch_sklearn
from .patch import unpatch_sklearn as unpatch_sklearn
from .tables.comparison import compare_table as compare_table
from .tables.errors import TableError as TableError
from .tables.errors import TableWarning as TableWarning
from .tables.fitting import fit_table as fit_table
from .tables.model import TableModel as TableModel

__version__: str
