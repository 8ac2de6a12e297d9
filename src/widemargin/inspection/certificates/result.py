"""The result of `certify`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widemargin.inspection.text import format_table
from widemargin.runtime.arrays import Matrix

MAX_PRINTED_PROBLEMS = 10


class Problem(NamedTuple):
    """One optimisation problem. With more than two classes, each pair or class has one."""

    name: str
    primal: float
    dual: float
    kkt_violation: float
    intercept_range: tuple[float, float]  # the intercepts with the same objective as the model's

    @property
    def gap(self) -> float:
        return self.primal - self.dual

    @property
    def relative_gap(self) -> float:
        scale = max(abs(self.primal), abs(self.dual))
        return self.gap / scale if 0 < scale < np.inf else self.gap


@dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """The result of `certify`. The optimum lies between `dual` and `primal`.

    With more than two classes, `alpha`, `slack` and `kind` have a column for each problem that a
    row is in: each other class in order for one-vs-one, and each class for one-vs-rest.

    Parameters
    ----------
    model : str
        The name of the estimator's class.
    problems : tuple of Problem
        For each pair or class: `name`, `primal`, `dual`, `gap`, `relative_gap`, `kkt_violation`
        and `intercept_range`.
    tol : float
        The tolerance that was tested: the model's `tol_` if it has one, and otherwise its `tol`.
    optimal : bool
        Whether the model meets `tol`.
    alpha : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        Each row's multiplier. In a regression it is signed.
    slack : ndarray of the shape of alpha
        How far each row violates its margin, tube or boundary.
    kind : ndarray of the shape of alpha
        Where each row lies, such as "on the margin" or "misclassified".
    counts : dict of str to int
        The number of entries of each kind.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> X, y = [[0], [2], [5]], [0, 1, 1]
    >>> certificate = inspection.certify(SVC(kernel="linear").fit(X, y), X, y)
    >>> round(certificate.primal, 2), round(certificate.dual, 2)
    (0.5, 0.5)
    """

    model: str
    problems: tuple[Problem, ...]
    tol: float
    optimal: bool
    alpha: Matrix
    slack: Matrix
    kind: NDArray[Any]
    counts: dict[str, int]

    @property
    def primal(self) -> float:
        """The model's objective, summed over its problems."""
        return sum(problem.primal for problem in self.problems)

    @property
    def dual(self) -> float:
        """A lower bound on the objective of any model."""
        return sum(problem.dual for problem in self.problems)

    @property
    def gap(self) -> float:
        """The duality gap, `primal - dual`."""
        return self.primal - self.dual

    @property
    def relative_gap(self) -> float:
        """The gap as a fraction of the objective, in the problem where that is largest."""
        return max(problem.relative_gap for problem in self.problems)

    @property
    def kkt_violation(self) -> float:
        """The largest violation of the KKT conditions, by LIBSVM's stopping measure."""
        return max(problem.kkt_violation for problem in self.problems)

    def __repr__(self) -> str:
        status = "optimal" if self.optimal else "NOT optimal"
        lines = [f"{self.model} on {len(self.alpha):,} rows: {status} to tol={self.tol:g}"]
        objectives = [
            ("primal", f"{self.primal:.8g}", ""),
            ("dual", f"{self.dual:.8g}", ""),
            ("gap", f"{self.gap:.2g}", f"(relative {self.relative_gap:.2g})"),
            ("KKT violation", f"{self.kkt_violation:.2g}", ""),
        ]
        lines += format_table(objectives, "<><")
        has_several = len(self.problems) > 1
        lines.append("Rows, counted once in each of their problems" if has_several else "Rows")
        header = "", "count", "alpha > 0", "summed slack"
        lines += format_table([header, *map(self._summarize_kind, self.counts)])
        if has_several:
            worst = sorted(self.problems, key=lambda p: -p.relative_gap)[:MAX_PRINTED_PROBLEMS]
            rows = [
                (p.name, p.primal, p.dual, f"{p.gap:.2g}", f"{p.kkt_violation:.2g}") for p in worst
            ]
            lines.append(f"Problems ({len(self.problems):,}), by relative gap")
            lines += format_table([("", "primal", "dual", "gap", "KKT violation"), *rows])
        return "\n".join(lines)

    def _summarize_kind(self, kind: str) -> tuple[str, ...]:
        mask = self.kind == kind
        support_count = np.count_nonzero(self.alpha[mask])
        slack = self.slack[mask].sum()
        return kind, f"{self.counts[kind]:,}", f"{support_count:,}", f"{slack:.4g}"
