"""numpydoc entries that several estimators share, and the decorator that inserts them.

An entry is a type on its first line, followed by the description.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from textwrap import indent

SHARED_ENTRIES = {
    # Arguments of methods
    "X": """{array-like, sparse matrix} of shape (n_samples, n_features)
        The samples. With `kernel="precomputed"`, the kernel values between these samples and the
        training samples. With a kernel on strings or other objects, a sequence of those.""",
    "y": """array-like of shape (n_samples,) or (n_samples, n_outputs)
        Class labels for a classifier, or numbers for a regressor. Outlier detectors ignore it.
        `SVR` takes a column for each target, and `SVC` and `LinearSVC` a column of 0 and 1 for
        each label.""",
    "sample_weight": """array-like of shape (n_samples,)
        Nonnegative weights. A weight of 2 equals two copies of the sample, and 0 removes it.""",
    "groups": """array-like of shape (n_samples,)
        Group labels for a `cv` splitter such as `GroupKFold`.""",
    "params": """dict
        Metadata for callbacks, such as `X_val` and `y_val`. It requires
        `sklearn.set_config(enable_metadata_routing=True)`.""",
    # Parameters of the formulation
    "C": """float
        The weight of the summed loss against the penalty. A smaller C regularises more.""",
    "nu": """float
        In (0, 1]. An upper bound on the fraction of samples with a nonzero loss, and a lower bound
        on the fraction of support vectors.""",
    "epsilon": """float
        Residuals up to this size, in the units of y, have no loss.""",
    "contamination": """float
        In (0, 0.5]. The fraction of new samples from the training distribution to flag as outliers.
        The threshold is then set from the scores of five cross-validation folds.""",
    "class_weight": """dict or "balanced"
        A factor on the loss of each class, by label. "balanced" gives every class the same total
        weight. For a multilabel y it applies within each label, whose classes are 0 and 1.""",
    "multi_class": """{"ovo", "ovr"}
        Train one function for each pair of classes, or one for each class against the rest.""",
    "decision_function_shape": """{"ovr", "ovo"}
        Whether `decision_function` has a column for each class or for each pair of classes.""",
    "break_ties": """bool
        Break tied one-vs-one votes by the pairs' scores. If False, the first class wins.""",
    "probability": """bool
        Enable `predict_proba`, by Platt scaling on five cross-validation folds. `predict` then
        returns the class with the largest probability times `class_weight_`.""",
    # Parameters of the kernel
    "kernel": """str, Kernel or callable
        "linear", "poly", "rbf", "sigmoid", "laplacian", "precomputed", an object from
        `widemargin.kernels`, or a function `kernel(A, B)` that returns the `len(A)` by `len(B)`
        matrix of kernel values.""",
    "degree": """int
        The degree of the "poly" kernel, `(gamma * x @ z + coef0) ** degree`.""",
    "gamma": """{"scale", "auto"} or float
        The coefficient of the "rbf" kernel, `exp(-gamma * |x - z| ** 2)`, and of "poly" and
        "sigmoid". "scale" is `1 / (n_features * X.var())`, and "auto" is `1 / n_features`. For
        "laplacian", `exp(-gamma * sum(abs(x - z)))`, "scale" has `X.std()` for `X.var()`.""",
    "coef0": """float
        The constant term of the "poly" kernel and of "sigmoid", `tanh(gamma * x @ z + coef0)`.""",
    # Parameters of the solver
    "shrinking": """bool
        Temporarily remove the variables that stay at a bound. It affects only the speed.""",
    "tol": """float
        The largest accepted violation of the KKT conditions, as in LIBSVM. It is multiplied by a
        factor that follows the units of y and of the kernel, and `tol_` holds the product.""",
    "cache_size": """float
        The limit on stored kernel values, in megabytes.""",
    "verbose": """bool or int
        Show progress on `sys.stderr`: a bar in a terminal or a notebook, and lines in a log.""",
    "max_iter": """int
        The iteration limit for each binary or regression problem, or -1 for no limit.""",
    "max_time": """float
        The time limit in seconds. A fit that reaches it returns the model of the largest subsample
        that the time allowed, and emits a `ConvergenceWarning`.""",
    "random_state": """int or RandomState
        Accepted for compatibility with scikit-learn. The fit is deterministic.""",
    "warm_start": """bool
        Start `fit` from the previous model's coefficients. It affects only the speed.""",
    "n_jobs": """int
        The number of threads. -1 is all cores, and -2 all but one. None is all cores, or
        `OMP_NUM_THREADS` if that is set.""",
    "device": """str
        The device for kernel evaluation, such as "cpu", "cuda" or "cuda:1". None is the device
        that holds X. A GPU requires the `gpu` extra.""",
    # Parameters of the searches
    "Cs": """int or list of float
        The values of C, or their number on a log scale. None derives them from the data.""",
    "gammas": """int or list of float, "scale" or "auto"
        The values of gamma, given as for `Cs`. With a Kernel object they set its `gamma`.""",
    "epsilons": """int or list of float
        The values of epsilon, given as for `Cs`. If it is None while `Cs` and `gammas` are both
        given, epsilon is 0.1.""",
    "cv": """int, cross-validation splitter or iterable
        The number of folds, a scikit-learn splitter, or pairs of train and test indices.""",
    "scoring": """str or callable
        A scikit-learn scorer or its name. None is accuracy or R squared, which is fastest.""",
    # Fitted attributes
    "classes_": """ndarray of shape (n_classes,)
        The sorted class labels. A class with zero total weight is omitted. After a multilabel fit,
        the column indices of y.""",
    "n_outputs_": """int
        The number of targets, labels or quantiles. It exists only if predictions have a column for
        each.""",
    "class_weight_": """ndarray of shape (n_classes,) or (n_outputs, 2)
        The factor on the loss of each class.""",
    "support_": """ndarray of shape (n_SV,)
        The indices of the support vectors in the training data, ordered by class.""",
    "support_vectors_": """{ndarray, sparse matrix} of shape (n_SV, n_features)
        The support vectors. It is empty for a precomputed kernel.""",
    "n_support_": """ndarray of shape (n_classes,) or (1,)
        The number of support vectors of each class.""",
    "dual_coef_": """{ndarray, sparse matrix} of shape (n_classes - 1, n_SV) or (1, n_SV)
        The signed dual coefficients, in LIBSVM's layout. With `multi_class="ovr"` and three or
        more classes, there is a row for each class. With `n_outputs_`, there is one for each
        output.""",
    "intercept_": """ndarray of shape (n_functions,)
        The constant term of each decision function. There is one function, or one for each pair of
        classes, class, target, label or quantile.""",
    "coef_": """{ndarray, sparse matrix} of shape (n_functions, n_features)
        The feature weights of each decision function. Only for the linear kernel.""",
    "kernel_": """Kernel, callable or "precomputed"
        The kernel, with gamma resolved to a number.""",
    "probA_": """ndarray of shape (n_functions,)
        With `probability=True`, A in P(first class) = 1 / (1 + exp(A * score + B)). After a
        multilabel fit, that is the probability of the label.""",
    "probB_": """ndarray of shape (n_functions,)
        With `probability=True`, B in the same sigmoid.""",
    "temperature_": """float
        With `probability=True`, the factor on the logits of three or more classes.""",
    "logit_offset_": """ndarray of shape (n_classes,)
        With `probability=True`, `log(class_weight_)`, which `predict` and `decision_function` add
        to the log probabilities.""",
    "offset_": """ndarray of shape (1,)
        The threshold: `decision_function(X) = score_samples(X) - offset_`.""",
    "intercept_shift_": """float
        With `contamination`, the amount by which `intercept_` exceeds the optimal intercept.""",
    "n_iter_": """int or ndarray of shape (n_functions,)
        The number of solver iterations.""",
    "tol_": """float
        The KKT violation that the solver had to reach: `tol` times the scale of the problem.""",
    "fit_status_": """int
        0 if the solver converged, and 1 if the fit emitted a `ConvergenceWarning`.""",
    "shape_fit_": """tuple of int
        The shape of the training data.""",
    "n_features_in_": """int
        The number of features seen in `fit`.""",
    "feature_names_in_": """ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if X had string column names.""",
    "best_params_": """dict
        The parameters with the highest mean cross-validation score.""",
    "best_score_": """float
        The mean cross-validation score of `best_params_`.""",
    "best_index_": """int
        The index of `best_params_` in `cv_results_`.""",
    "best_estimator_": """estimator
        The refitted model, as a plain estimator with `best_params_`.""",
    "cv_results_": """dict of ndarray
        The scores of every evaluated parameter setting, with the keys of `GridSearchCV`.""",
    "n_splits_": """int
        The number of cross-validation folds.""",
}

# For `LinearSVC` and `LinearSVR`
LINEAR_ENTRIES = {
    "X": """{array-like, sparse matrix} of shape (n_samples, n_features)
        The samples.""",
    "penalty": """{"l2", "l1"}
        Half the squared norm of the weights, or the sum of their absolute values, which sets
        weights to exactly zero.""",
    "loss": """{"squared_hinge", "hinge"}
        The hinge loss is `max(0, 1 - y * score)`.""",
    "dual": """bool or "auto"
        Accepted for compatibility with scikit-learn. The solver is selected from the data.""",
    "tol": """float
        The largest accepted relative duality gap, `(primal - dual) / primal`.""",
    "multi_class": """{"ovr", "crammer_singer"}
        Train one function for each class against the rest, or all of them jointly with Crammer and
        Singer's loss, which ignores `penalty` and `loss`.""",
    "fit_intercept": """bool
        If False, the intercept is zero.""",
    "intercept_scaling": """float
        None leaves the intercept unpenalised. A number makes it the penalised weight of a constant
        feature with that value, as in LIBLINEAR.""",
    "coef_": """ndarray of shape (n_functions, n_features) or (n_features,)
        The feature weights of each decision function.""",
    "intercept_": """ndarray of shape (n_functions,) or float
        The constant term of each decision function, or 0.0 with `fit_intercept=False`.""",
    "n_iter_": """int
        The largest number of iterations of any problem.""",
    "duality_gap_": """float
        The largest relative duality gap of any problem, which bounds its suboptimality.""",
}

# For `KernelRidge` and `KernelNeighborsClassifier`
NAMED_KERNEL_ENTRIES = {
    "alpha": """float or array-like of shape (n_targets,)
        The weight of the penalty against the summed squared errors.""",
    "n_neighbors": """int
        The number of neighbours that vote.""",
    "weights": """{"uniform", "distance"}
        With "distance", each vote is divided by the neighbour's distance in feature space.""",
    "kernel": """str, Kernel or callable
        "linear", "poly", "rbf", "sigmoid", "laplacian", "chi2" or "cosine", an object from
        `widemargin.kernels`, or a function of two samples or of two sets of samples.
        `KernelRidge` also accepts "precomputed".""",
    "gamma": """float
        The coefficient of a named kernel. None is `1 / n_features`, or 1 for "chi2".""",
    "kernel_params": """dict
        Keyword arguments for a kernel function.""",
    "X_fit_": """{ndarray, sparse matrix} of shape (n_samples, n_features)
        The training samples.""",
    "dual_coef_": """ndarray of shape (n_samples,) or (n_samples, n_targets)
        The coefficient of each training sample in the kernel expansion.""",
    "labels_": """ndarray of shape (n_samples,)
        The index in `classes_` of each training sample's label.""",
}

# Placeholders that stand for several entries
GROUPS = {
    "kernel_attributes": "support_ support_vectors_ n_support_ dual_coef_ intercept_ coef_ kernel_ "
    "n_iter_ tol_ fit_status_ shape_fit_ n_features_in_ feature_names_in_",
    "classifier_attributes": "classes_ class_weight_ probA_ probB_ temperature_ logit_offset_",
    "search_attributes": "best_params_ best_score_ best_index_ best_estimator_ cv_results_ "
    "n_splits_",
}


def fill_docstring[Documented: Callable[..., object]](
    family_entries: Mapping[str, str] | None = None, /, **overrides: str
) -> Callable[[Documented], Documented]:
    """Return a decorator that replaces each docstring line `$name` with numpydoc entries.

    `$parameters` stands for every parameter in the signature, with its default. Any other name is
    a key of `GROUPS` or an entry. `overrides` take precedence over `family_entries`, and those
    over `SHARED_ENTRIES`.
    """
    entries = {**SHARED_ENTRIES, **(family_entries or {}), **overrides}

    def decorate(documented: Documented) -> Documented:
        parameters = dict(inspect.signature(documented).parameters)
        parameters.pop("self", None)
        groups = GROUPS | {"parameters": " ".join(parameters)}

        def format_entries(placeholder: re.Match[str]) -> str:
            names = groups.get(placeholder[1], placeholder[1]).split()
            return "\n".join(
                _format_entry(name, entries[name], parameters.get(name)) for name in names
            )

        if documented.__doc__:  # `python -OO` removes docstrings
            template = inspect.cleandoc(documented.__doc__)
            documented.__doc__ = re.sub(r"(?m)^\$(\w+)$", format_entries, template)
        return documented

    return decorate


def _format_entry(name: str, entry: str, parameter: inspect.Parameter | None) -> str:
    type_text, description = inspect.cleandoc(entry).split("\n", 1)
    if parameter and parameter.kind is parameter.VAR_KEYWORD:
        name = f"**{name}"
    if parameter and parameter.default is not parameter.empty:
        type_text += f", default={parameter.default!r}".replace("'", '"')
    return f"{name} : {type_text}\n{indent(description, '    ')}"
