"""Workloads: a data set, its preprocessing, and the estimator that is timed on it."""

import argparse
import tomllib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import datasets
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler, normalize

TEST_ROW_COUNT = 10_000
DATA_FILE_SUFFIXES = ("", ".npz", ".csv", ".svm", ".txt")


@dataclass(frozen=True)
class Workload:
    """One entry of a workloads file."""

    name: str
    group: str  # fit, small, linear, small-linear, predict, one-row, proba or tune
    data: str  # a generator, one of scikit-learn's bundled data sets, or a file's stem
    rows: int
    prepare: str = "none"  # none, standardize, pixels, unit-float32, or gram (precomputed RBF)
    estimator: str = "SVC"
    params: dict = field(default_factory=dict)
    grid: dict = field(default_factory=dict)

    @property
    def is_linear(self) -> bool:
        return self.estimator.startswith("Linear")

    @property
    def times_prediction(self) -> bool:
        return self.group in ("predict", "one-row")


class TrainTestSplit(NamedTuple):
    X: np.ndarray | sp.csr_matrix
    y: np.ndarray
    X_test: np.ndarray | sp.csr_matrix
    y_test: np.ndarray


def create_argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).parent / "generated.toml")
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of data files")
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling the rows")
    return parser


def read_workloads(path: Path) -> list[Workload]:
    return [Workload(name, **entry) for name, entry in tomllib.loads(path.read_text()).items()]


def load_split(workload: Workload, data_directory: Path, seed: int) -> TrainTestSplit:
    """Sample `workload.rows` float64 training rows, and test rows from the remainder."""
    train_count = workload.rows
    X, y = _load_dataset(workload.data, train_count + TEST_ROW_COUNT, data_directory)
    order = np.random.default_rng(seed).permutation(X.shape[0])[: train_count + TEST_ROW_COUNT]
    X, y = X[order].astype(float), y[order].astype(float)
    if workload.prepare == "standardize":
        X = StandardScaler().fit(X[:train_count]).transform(X)
    elif workload.prepare == "pixels":
        X /= 255
    elif workload.prepare == "unit-float32":
        X = normalize(X).astype(np.float32)
    elif workload.prepare == "gram":
        X = rbf_kernel(X, X[:train_count])
    if workload.estimator.endswith("SVR"):
        y = (y - y[:train_count].mean()) / y[:train_count].std()
    return TrainTestSplit(X[:train_count], y[:train_count], X[train_count:], y[train_count:])


def to_dense(X) -> np.ndarray:
    return np.asarray(X.toarray() if sp.issparse(X) else X, dtype=float)


def _load_dataset(name: str, row_count: int, data_directory: Path):
    """Return X and y. Only a generator uses `row_count`: other sources return all their rows."""
    if name in GENERATORS:
        return GENERATORS[name](row_count, np.random.default_rng(0))
    if name in ("digits", "breast_cancer", "diabetes", "wine"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    for suffix in DATA_FILE_SUFFIXES:
        if (path := data_directory / f"{name}{suffix}").is_file():
            return _read_data_file(path)
    raise SystemExit(f"There is no file named {name} in {data_directory}. Set --data.")


def _read_data_file(path: Path):
    """Read an .npz of X and y (or CSR's arrays and y), a CSV with y last, or LIBSVM text."""
    if path.suffix == ".csv":
        values = np.loadtxt(path, delimiter=",", skiprows=1)
        return values[:, :-1], values[:, -1]
    if path.suffix != ".npz":
        return datasets.load_svmlight_file(path)
    arrays = np.load(path)
    if "X" in arrays:
        return arrays["X"], arrays["y"]
    csr_arrays = arrays["data"].astype(float), arrays["indices"], arrays["indptr"]
    return sp.csr_matrix(csr_arrays, shape=arrays["shape"]), arrays["y"]


def create_mixture_generator(feature_count, class_count, separation, priors=None, t_degrees=1e3):
    """Return a generator of three Student's t clusters per class, about `separation` apart."""

    def generate_mixture(row_count, rng):
        y = rng.choice(class_count, row_count, p=priors)
        centers = rng.normal(
            0, separation / np.sqrt(2 * feature_count), (class_count, 3, feature_count)
        )
        X = centers[y, rng.integers(3, size=row_count)]
        return X + rng.standard_t(t_degrees, X.shape), y

    return generate_mixture


def generate_embeddings(row_count, rng, feature_count=2000):
    """Generate dense features that depend on 30 latent ones."""
    latent, y = create_mixture_generator(30, 2, 4)(row_count, rng)
    X = np.tanh(latent @ rng.normal(0, 0.2, (30, feature_count)))
    return X + rng.normal(0, 0.1, X.shape), y


def generate_documents(row_count, rng, vocabulary_size=50_000, length=80, topic_count=4):
    """Generate unit-norm rows of Zipf-distributed word counts, 15% of them topic-specific."""
    y = rng.integers(topic_count, size=row_count)
    ranks = (vocabulary_size ** rng.random((row_count, length))).astype(int)
    topic_ranks = ranks // topic_count * topic_count + y[:, None]
    ranks = np.where(rng.random(ranks.shape) < 0.15, topic_ranks, ranks).ravel()
    entries = np.log1p(ranks + 1.0), (np.arange(row_count).repeat(length), ranks)
    X = sp.csr_matrix(entries, (row_count, vocabulary_size + topic_count))
    return sp.csr_matrix(X.multiply(1 / sp.linalg.norm(X, axis=1)[:, None])), y


def generate_noisy_labels(row_count, rng):
    """Generate 18 normal features, of which four determine the label. The Bayes error is 9.7%."""
    X = rng.normal(size=(row_count, 18))
    signal = np.sin(2 * X[:, 0] * X[:, 1]) + X[:, 2] ** 2 - 1 + X[:, 3]
    return X, signal + rng.normal(0, 0.5, row_count) > 0


def generate_peaks(row_count, rng):
    """Generate a regression on 12 features, whose target has narrow peaks in three of them."""
    X = rng.normal(size=(row_count, 12))
    return X, np.exp(-4 * X[:, :3] ** 2).sum(axis=1) + X[:, 3] / 3 + rng.normal(0, 0.2, row_count)


GENERATORS = {
    "peaks": generate_peaks,
    "twelve": create_mixture_generator(40, 12, 6),
    "sentences": partial(generate_embeddings, feature_count=768),
    "long-documents": partial(generate_documents, length=400, topic_count=2),
    "noisy": generate_noisy_labels,
    "overlap": create_mixture_generator(20, 2, 3.5),
    "separate": create_mixture_generator(10, 2, 12),
    "hundred": create_mixture_generator(30, 100, 9),
    "rare": create_mixture_generator(15, 2, 4, priors=[0.99, 0.01]),
    "heavy": create_mixture_generator(8, 2, 5, t_degrees=1.5),
    "embeddings": generate_embeddings,
    "documents": generate_documents,
    "friedman": lambda row_count, _: datasets.make_friedman1(row_count, noise=1.0, random_state=0),
}
