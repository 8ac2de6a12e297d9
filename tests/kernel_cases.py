"""Every kind of kernel, with its definition for two rows in plain NumPy."""

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.kernels import (
    RBF,
    ChiSquared,
    Cosine,
    Kernel,
    Laplacian,
    LearnedKernel,
    Linear,
    Polynomial,
    Sigmoid,
    Spectrum,
    Tanimoto,
    exp,
)
from widemargin.runtime.arrays import compute_offsets


class RationalQuadratic(Kernel):
    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def evaluate(self, pair):
        return (1 + pair.squared_distance / self.alpha) ** -self.alpha


class Exponential(Kernel):
    """The square root amplifies the rounding error of a distance similarity zero."""

    def evaluate(self, pair):
        return np.exp(-np.sqrt(pair.squared_distance))


class EveryFunction(Kernel):
    """Not a Mercer kernel, but an expression that uses every bytecode instruction."""

    def evaluate(self, pair):
        similarity = np.maximum(1 - pair.manhattan / 9, 0) + np.minimum(pair.dice, 0.25)
        return similarity + np.log(2 + abs(np.tanh(pair.dot - 1))) / (3 + pair.dice) ** 2


def compute_squared_distance(x, z):
    return ((x - z) ** 2).sum(axis=-1)


def compute_dot(x, z):
    return (x * z).sum(axis=-1)


def compute_manhattan(x, z):
    return abs(x - z).sum(axis=-1)


def divide_or_default(a, b, default):
    return np.where(b == 0, default, a / np.where(b == 0, 1, b))


def compute_chi_squared(x, z):
    return divide_or_default((x - z) ** 2, x + z, 0).sum(axis=-1)


def compute_tanimoto(x, z):
    return divide_or_default(
        compute_dot(x, z), compute_dot(x, x) + compute_dot(z, z) - compute_dot(x, z), 1
    )


def compute_every_function(x, z):
    dice = divide_or_default(2 * compute_dot(x, z), compute_dot(x, x) + compute_dot(z, z), 1)
    similarity = np.maximum(1 - compute_manhattan(x, z) / 9, 0) + np.minimum(dice, 0.25)
    return similarity + np.log(2 + abs(np.tanh(compute_dot(x, z) - 1))) / (3 + dice) ** 2


def compute_learned(x, z):
    """The kernel of the case "learned", on the first two features."""
    warped = [2 * v.clip(0, 0.5) + (v.clip(0.5, 2) - 0.5) / 3 for v in (x[..., 0], z[..., 0])]
    projected = (x - z)[..., :2] @ [0.5, -1]
    return 0.3 * np.exp(-abs(warped[0] - warped[1])) + 0.7 / (1 + projected**2)


CASES = {
    "learned": (
        LearnedKernel([[0, 0.5, 2]] * 2, [[1, 0.5], [0, 0]], [[0.5], [-1]], 0.3, 0.7).on([0, 1]),
        compute_learned,
    ),
    "linear": (Linear(), compute_dot),
    "polynomial": (Polynomial(3, 0.5, 1.0), lambda x, z: (0.5 * compute_dot(x, z) + 1) ** 3),
    "degree 0": (Polynomial(0), lambda x, z: 1 + 0 * compute_dot(x, z)),
    "rbf": (RBF(0.7), lambda x, z: np.exp(-0.7 * compute_squared_distance(x, z))),
    "sigma": (RBF(sigma=2), lambda x, z: np.exp(-compute_squared_distance(x, z) / 8)),
    "gamma 0": (RBF(0), lambda x, z: 1 + 0 * compute_dot(x, z)),
    "sigmoid": (Sigmoid(0.3, -0.5), lambda x, z: np.tanh(0.3 * compute_dot(x, z) - 0.5)),
    "laplacian": (Laplacian(0.4), lambda x, z: np.exp(-0.4 * compute_manhattan(x, z))),
    "chi-squared": (ChiSquared(0.6), lambda x, z: np.exp(-0.6 * compute_chi_squared(x, z))),
    "tanimoto": (Tanimoto(), compute_tanimoto),
    "cosine": (
        Cosine(),
        lambda x, z: divide_or_default(
            compute_dot(x, z), np.sqrt(compute_dot(x, x) * compute_dot(z, z)), 0
        ),
    ),
    "scaled": (2.5 * Linear() + 1, lambda x, z: 2.5 * compute_dot(x, z) + 1),
    "zero factor": (0 * Linear() + RBF(), lambda x, z: np.exp(-compute_squared_distance(x, z))),
    "sum": (
        RBF() + Polynomial(2),
        lambda x, z: np.exp(-compute_squared_distance(x, z)) + compute_dot(x, z) ** 2,
    ),
    "shared metric": (
        RBF(1) + RBF(0.1) / 2,
        lambda x, z: (
            np.exp(-compute_squared_distance(x, z))
            + np.exp(-0.1 * compute_squared_distance(x, z)) / 2
        ),
    ),
    "product": (
        Laplacian() * Tanimoto(),
        lambda x, z: np.exp(-compute_manhattan(x, z)) * compute_tanimoto(x, z),
    ),
    "power": ((Linear() + 1) ** 2, lambda x, z: (compute_dot(x, z) + 1) ** 2),
    "exp": (exp(Linear() / 4), lambda x, z: np.exp(compute_dot(x, z) / 4)),
    "columns": (
        RBF().on([0, 2]) * ChiSquared().on(range(1, 4)) + Linear().on(-1),
        lambda x, z: (
            np.exp(
                -compute_squared_distance(x[..., [0, 2]], z[..., [0, 2]])
                - compute_chi_squared(x[..., 1:4], z[..., 1:4])
            )
            + x[..., -1] * z[..., -1]
        ),
    ),
    "custom": (
        RationalQuadratic(1.5),
        lambda x, z: (1 + compute_squared_distance(x, z) / 1.5) ** -1.5,
    ),
    "custom root": (Exponential(), lambda x, z: np.exp(-np.sqrt(compute_squared_distance(x, z)))),
    "every function": (EveryFunction(), compute_every_function),
}
NOT_MERCER = {"sigmoid", "every function"}
STRING_KERNELS = [Spectrum(2), Spectrum(3, normalize=True), exp(Spectrum(1) / 50) + Spectrum(2)]


def compute_reference_matrix(definition, X, Z):
    return definition(X[:, None], Z[None])


def make_rows(count, wide=False, seed=0):
    """Rows with no negative entry. One is all zeros, two are equal, and wide ones are sparse."""
    rng = np.random.default_rng(seed)
    feature_count, density = (60, 0.1) if wide else (5, 0.8)
    X = rng.random((count, feature_count)) * (rng.random((count, feature_count)) < density)
    X[:, 1] += 0.5  # a column whose median is not zero
    X[count // 2] = 0
    X[-1] = X[0]
    return X


def make_index_groups(sizes, row_count, rng):
    return RaggedIndices(rng.integers(row_count, size=sum(sizes)), compute_offsets(np.array(sizes)))


def make_strings(count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("ACGTé😀"), rng.integers(0, 20))) for _ in range(count)]
