"""Kernel objects: metrics between two rows, elementwise functions of them, and their algebra."""

from widemargin.kernels.base import (
    Exp,
    Kernel,
    OnColumns,
    Power,
    Product,
    Scaled,
    Shifted,
    Sum,
    exp,
)
from widemargin.kernels.domain import ChiSquared, Cosine, Laplacian, Spectrum, Tanimoto
from widemargin.kernels.expressions import Pair
from widemargin.kernels.learned import LearnedKernel
from widemargin.kernels.mercer import MercerCheck, check_mercer
from widemargin.kernels.standard import RBF, Linear, Polynomial, Sigmoid

__all__ = [
    "RBF",
    "ChiSquared",
    "Cosine",
    "Exp",
    "Kernel",
    "Laplacian",
    "LearnedKernel",
    "Linear",
    "MercerCheck",
    "OnColumns",
    "Pair",
    "Polynomial",
    "Power",
    "Product",
    "Scaled",
    "Shifted",
    "Sigmoid",
    "Spectrum",
    "Sum",
    "Tanimoto",
    "check_mercer",
    "exp",
]
