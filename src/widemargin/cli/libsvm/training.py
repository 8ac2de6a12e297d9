"""Training by LIBSVM's conventions for label order, cross-validation and probability models."""

from dataclasses import replace
from typing import Any

import numpy as np

from widemargin.cli.libsvm import output
from widemargin.cli.libsvm.command import print_warning
from widemargin.cli.libsvm.options import C_SVC, NU_SVC, ONE_CLASS, PRECOMPUTED, TrainingOptions
from widemargin.formats.libsvm.data import read_rows
from widemargin.formats.libsvm.model import (
    ESTIMATORS,
    KERNEL_NAMES,
    from_estimator,
    get_serial_numbers,
)
from widemargin.formats.libsvm.model_text import (
    DENSITY_MARKS,
    KERNEL_PARAMETERS,
    SVM_TYPES,
    LibsvmModel,
    has_serial_number,
    write_model,
)
from widemargin.formats.libsvm.parser import MAX_FEATURE_INDEX, ParsedRows, concatenate_rows
from widemargin.formats.libsvm.prediction import Predictor, extract_kernel_values
from widemargin.runtime.arrays import Indices, Vector

LAPLACE_FOLD_COUNT = 5
OUTLIER_THRESHOLD = 5 * np.sqrt(2)  # 5 standard deviations of a Laplace distribution of scale 1


def run_training(training_file: str, model_file: str, options: TrainingOptions) -> None:
    """Train on `training_file` and write `model_file`, or with -v print cross-validation scores."""
    rows = concatenate_rows(list(read_rows(training_file)))
    if options.kernel_type == PRECOMPUTED:
        _check_serial_numbers(rows)
    if options.is_classification:
        rows = rows._replace(leading_values=_check_labels(rows.leading_values, options))
    options = replace(options, gamma=options.gamma or 1 / max(rows.max_index, 1))
    if options.fold_count is None:
        write_model(_train_model(rows, options), model_file)
        return
    y = rows.leading_values[:, 0]
    if options.fold_count > len(y):
        print_warning(
            "# folds > # data. Will use # folds = # data instead (leave-one-out cross validation)"
        )
    scores = output.RunningScores()
    scores.add_batch(_predict_out_of_fold(rows, options, options.fold_count), y)
    for line in scores.format_scores(is_regression=options.svm_type > ONE_CLASS):
        print("Cross Validation", line)


def _check_serial_numbers(rows: ParsedRows) -> None:
    """Check that each row of a precomputed kernel starts with a valid `0:serial_number`."""
    if not (is_valid := has_serial_number(rows)).all():
        raise ValueError(
            "Wrong input format: first column must be 0:sample_serial_number, and in row "
            f"{is_valid.argmin() + 1} it is not."
        )
    if get_serial_numbers(rows).max() > rows.max_index:
        raise ValueError("Wrong input format: sample_serial_number out of range")


def _check_labels(values: Any, options: TrainingOptions) -> Any:
    """Return `values` truncated to integer class labels, checked against -w and -n."""
    labels = np.trunc(values)
    if abs(labels).max() > MAX_FEATURE_INDEX:
        raise ValueError(f"A class label exceeds {MAX_FEATURE_INDEX}. For a regression, use -s 3.")
    if (labels != values).any():
        print_warning("fractional class labels are truncated. For a regression, use -s 3.")
    for label in options.class_weight.keys() - set(labels.ravel().tolist()):
        print_warning(f"class label {label} specified in weight is not found")
    if options.svm_type == NU_SVC and options.nu > (max_nu := _compute_max_nu(labels)):
        max_nu = np.floor(max_nu * 1e6) / 1e6  # rounded down, so the printed value is feasible
        raise ValueError(f"specified nu is infeasible. Use -n {max_nu:g} or less.")
    return labels


def _compute_max_nu(y: Any) -> float:
    """Return the largest nu that is feasible for every pair of the classes in `y`."""
    class_sizes = np.unique_counts(y).counts
    return float(2 * class_sizes.min() / (class_sizes.min() + class_sizes.max()))


def _train_model(rows: ParsedRows, options: TrainingOptions) -> LibsvmModel:
    """LIBSVM's `svm_train`: fit one model on `rows`, and print its log unless `options.quiet`."""
    y: Any = rows.leading_values[:, 0]
    labels, y = _encode_labels(y) if options.is_classification else ([], y)
    if len(labels) == 1:
        return _create_constant_model(labels[0], options)
    if options.kernel_type == PRECOMPUTED:
        serial_numbers = get_serial_numbers(rows)
        X = extract_kernel_values(rows, int(serial_numbers.max()))
        if not np.array_equal(serial_numbers - 1, np.arange(len(y))):
            X = X[:, serial_numbers - 1]
    else:
        X = rows.to_csr(0, rows.max_index + 1)
    estimator = _create_estimator(options, labels, y).fit(X, y)
    if estimator.tol_ > options.tol:  # `tol` grows with the problem's scale, and -e is absolute
        estimator.set_params(tol=options.tol**2 / estimator.tol_).fit(X, y)
    model = from_estimator(estimator, first_index=0)
    if options.kernel_type == PRECOMPUTED:
        values = serial_numbers[estimator.support_].astype(np.float64)
        model = replace(model, vectors=model.vectors._replace(values=values))
    model = replace(model, labels=[labels[class_index] for class_index in model.labels])
    if options.probability and options.svm_type == ONE_CLASS:
        model = replace(model, density_marks=_compute_density_marks(estimator.decision_function(X)))
    elif options.probability and not labels:
        model = replace(model, prob_a=[_estimate_laplace_scale(rows, options)])
    if not options.quiet:
        format_log = output.format_classifier_log if labels else output.format_single_problem_log
        print(*format_log(model, estimator, rows, y, options), sep="\n")
    return model


def _encode_labels(y: Vector) -> tuple[list[int], Indices]:
    """Return the labels in LIBSVM's order, and each row's index into them.

    The order is that of first appearance, except that +1 precedes -1.
    """
    labels, first_rows, class_indices = np.unique(y, return_index=True, return_inverse=True)
    order = np.array([1, 0]) if labels.tolist() == [-1, 1] else first_rows.argsort()
    return list(map(int, labels[order])), order.argsort()[class_indices]


def _create_estimator(options: TrainingOptions, labels: list[int], y: Any) -> Any:
    estimator = ESTIMATORS[SVM_TYPES[options.svm_type]]()
    kernel_type, parameters = _get_kernel_parameters(options)
    for name in {"C", "nu", "epsilon", "cache_size", "tol"} & estimator.get_params().keys():
        parameters[name] = getattr(options, name)
    if labels:
        parameters["probability"] = bool(options.probability)
    if options.svm_type == C_SVC and (weights := options.class_weight):
        parameters["class_weight"] = dict(enumerate(weights.get(label, 1.0) for label in labels))
    if options.svm_type == NU_SVC:  # a fold's class balance may allow less than the file's
        parameters["nu"] = min(options.nu, _compute_max_nu(y))
    return estimator.set_params(
        kernel=KERNEL_NAMES[kernel_type], shrinking=bool(options.shrinking), **parameters
    )


def _get_kernel_parameters(options: TrainingOptions) -> tuple[str, dict[str, Any]]:
    """Return LIBSVM's name for the kernel, and the options that apply to it."""
    kernel_type = list(KERNEL_PARAMETERS)[options.kernel_type]
    return kernel_type, {name: getattr(options, name) for name in KERNEL_PARAMETERS[kernel_type]}


def _create_constant_model(label: int, options: TrainingOptions) -> LibsvmModel:
    """Return the model of a training set with the one class `label`."""
    if not options.quiet:
        print("WARNING: training data in only one class.\nTotal nSV = 0")
    svm_type = SVM_TYPES[options.svm_type]
    model = LibsvmModel(
        svm_type, *_get_kernel_parameters(options), concatenate_rows([]), [], [label], [0]
    )
    return replace(model, prob_a=[], prob_b=[]) if options.probability else model


def _predict_out_of_fold(rows: ParsedRows, options: TrainingOptions, fold_count: int) -> Vector:
    """Return each row's prediction by the model trained without its fold.

    Folds are stratified for classifiers. `StratifiedKFold` would reject a `fold_count` above every
    class's size, which LIBSVM accepts up to leave-one-out.
    """
    y = rows.leading_values[:, 0]
    if len(y) < 2:
        raise ValueError("Cross validation needs at least two rows.")
    order = np.random.default_rng(0).permutation(len(y))
    if options.is_classification:
        order = order[y[order].argsort(kind="stable")]
    else:
        options = replace(options, probability=0)
    predictions = np.empty(len(y))
    for fold in range(min(fold_count, len(y))):
        test_indices = np.sort(order[fold::fold_count])
        model = _train_model(rows.take(np.delete(np.arange(len(y)), test_indices)), options)
        outputs = Predictor(model).predict_output_rows(
            rows.take(test_indices), bool(options.probability)
        )
        predictions[test_indices] = outputs[:, 0]
    return predictions


def _estimate_laplace_scale(rows: ParsedRows, options: TrainingOptions) -> float:
    """Return the mean absolute out-of-fold error without outliers, as `svm_svr_probability`."""
    predictions = _predict_out_of_fold(rows, replace(options, quiet=True), LAPLACE_FOLD_COUNT)
    errors = abs(predictions - rows.leading_values[:, 0])
    return float(errors[errors <= OUTLIER_THRESHOLD * errors.mean()].mean())


def _compute_density_marks(scores: Vector) -> list[float] | None:
    """Return thresholds that split the negative `scores` into equal-sized bins, and the
    non-negative ones into as many, as `svm_one_class_probability` does."""
    scores = np.sort(scores)
    outlier_scores, inlier_scores = scores[scores < 0], scores[scores >= 0]
    bin_count = DENSITY_MARKS // 2
    if min(len(outlier_scores), len(inlier_scores)) < bin_count:
        print_warning(f"probabilities need at least {bin_count} normal rows and as many outliers.")
        return None
    bins = np.arange(bin_count)
    lower_edges = outlier_scores[bins * len(outlier_scores) // bin_count]
    upper_edges = inlier_scores[(bins + 1) * len(inlier_scores) // bin_count - 1]
    edges = np.concatenate([lower_edges, [0], upper_edges])
    return ((edges[:-1] + edges[1:]) / 2).tolist()
