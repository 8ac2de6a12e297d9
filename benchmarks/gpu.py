"""Time a GPU beside all the CPU's cores, and beside cuML and ThunderSVM where they are installed.

Each time is from host arrays to a model or to labels, after a first call that compiles.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import joblib
import numpy as np
import torch
from optimality import compute_csvc_violation
from sklearn.model_selection import GridSearchCV
from timing import time_call
from workloads import Workload, create_argument_parser, load_split, read_workloads

from widemargin import SVC, SVCCV

PEER_MODULES = {"cuml": "cuml.svm", "thundersvm": "thundersvm"}
MIN_SECONDS = 2.0
WARM_UP_ROW_COUNT = 5000
BLOCK_VALUE_COUNT = 2**27


def create_model(contender: str, workload: Workload, X: np.ndarray):
    params = {"gamma": 1 / (X.shape[1] * X.var())} | workload.params
    if contender in PEER_MODULES:
        model = import_module(PEER_MODULES[contender]).SVC(**params)
        return GridSearchCV(model, workload.grid) if workload.grid else model
    if workload.grid:
        return SVCCV(Cs=workload.grid["C"], gammas=workload.grid["gamma"], device=contender)
    return SVC(device=contender, **workload.params)


def measure_workload(contender: str, workload: Workload, split):
    """Return the time and the fitted model. A prediction is of the training rows."""
    model = create_model(contender, workload, split.X)
    model.fit(split.X[:WARM_UP_ROW_COUNT], split.y[:WARM_UP_ROW_COUNT]).predict(split.X_test)
    if workload.times_prediction:
        model.fit(split.X, split.y)
        return time_call(lambda: model.predict(split.X), MIN_SECONDS)[0], model
    return time_call(lambda: model.fit(split.X, split.y), MIN_SECONDS)


def compute_violation(model, X: np.ndarray, y: np.ndarray) -> float:
    """Return the KKT violation, from kernel values that PyTorch computes in float64."""
    rows = torch.as_tensor(X, device="cuda")
    vectors = rows[model.support_]

    def multiply_kernel(coef: np.ndarray) -> np.ndarray:
        weights = torch.as_tensor(coef, device="cuda")
        products = [
            torch.cdist(block, vectors).square_().mul_(-model.kernel_.gamma).exp_() @ weights
            for block in rows.split(BLOCK_VALUE_COUNT // len(vectors))
        ]
        return torch.cat(products).cpu().numpy()

    C = getattr(model, "best_params_", model.get_params())["C"]
    return compute_csvc_violation(y, model.support_, model.dual_coef_, C, multiply_kernel)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("names", nargs="*", help="workloads (default: all)")
    parser.set_defaults(workloads=Path(__file__).with_suffix(".toml"))
    arguments = parser.parse_args()
    peers = [name for name in PEER_MODULES if find_spec(name)]
    print(f"{torch.cuda.get_device_name()}, {joblib.cpu_count()} CPU cores, peers: {peers or None}")
    speedups = {contender: [] for contender in ["cpu", *peers]}
    for workload in read_workloads(arguments.workloads):
        if arguments.names and workload.name not in arguments.names:
            continue
        split = load_split(workload, arguments.data, arguments.seed)
        gpu_seconds, model = measure_workload("cuda", workload, split)
        print(
            f"{workload.name}: GPU {gpu_seconds:.3f} s, {len(model.support_):,} support vectors, "
            f"accuracy {model.score(split.X_test, split.y_test):.4f}, "
            f"KKT violation {compute_violation(model, split.X, split.y):.1e}"
        )
        for contender, ratios in speedups.items():
            seconds, model = measure_workload(contender, workload, split)
            accuracy = np.mean(model.predict(split.X_test) == split.y_test)
            ratio = seconds / gpu_seconds
            print(f"  {contender}: {seconds:.3f} s ({ratio:.1f}x), accuracy {accuracy:.4f}")
            if not workload.times_prediction:
                ratios.append(ratio)
    for contender, ratios in speedups.items():
        if ratios:
            print(f"geometric mean over {contender}, on the fits: {geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
