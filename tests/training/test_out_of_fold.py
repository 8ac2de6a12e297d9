"""Held-out scores, from the solver's gradient or from kernel values, against the definition."""

import numpy as np
import pytest
from samples import make_classification_data
from sklearn.metrics.pairwise import rbf_kernel

from widemargin.gram.factory import create_gram
from widemargin.kernels import RBF
from widemargin.solvers.problem import Settings
from widemargin.training import out_of_fold
from widemargin.training.formulations import CSVCFormulation
from widemargin.training.multiclass import SingleProblem
from widemargin.training.trainer import Trainer
from widemargin.training.training_set import KernelData


@pytest.mark.parametrize(("tol", "uses_gradient"), [(1e-3, True), (1e-9, False)])
def test_scores_of_a_path_are_within_tol(tol, uses_gradient):
    X, y = make_classification_data(1500)
    weights = 1.0 * (np.arange(1500) % 3 != np.arange(3)[:, None])
    kernel_data = KernelData(create_gram(X, RBF(0.3)), np.arange(1500))
    trainer = Trainer(SingleProblem(1.0 - 2 * y), kernel_data, weights)
    trainer.run([CSVCFormulation(C) for C in (0.1, 1.0)], Settings())
    for fold in range(3):
        rows = np.arange(fold, 1500, 3)
        fits = [trainer.get_result(step, fold) for step in range(2)]
        assert (out_of_fold._get_solver_sums(fits, rows, tol) is not None) == uses_gradient
        chunks = out_of_fold.compute_out_of_fold_scores(trainer, fits, rows, Settings(tol))
        ((_, path_scores),) = chunks
        for fit, scores in zip(fits, path_scores, strict=True):
            expected = fit.coef @ rbf_kernel(X[fit.support], X[rows], 0.3) + fit.intercepts
            np.testing.assert_allclose(scores, expected, 0, tol / 10)
