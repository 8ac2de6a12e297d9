"""Small seeded data sets."""

import numpy as np


def make_classification_data(
    row_count=120, feature_count=4, class_count=2, separation=1.0, seed=0, priors=None
):
    """Gaussian classes about `separation` apart, on a grid where adding a large offset is exact."""
    rng = np.random.default_rng(seed)
    y = rng.choice(class_count, row_count, p=priors)
    y[:class_count] = np.arange(class_count)
    X = (
        rng.normal(size=(row_count, feature_count))
        + separation * rng.normal(size=(class_count, feature_count))[y]
    )
    return np.round(X * 256) / 256, y


def make_regression_data(row_count=100, feature_count=3, seed=0):
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(row_count, feature_count)) * 256) / 256
    return X, np.cos(2 * X[:, 0]) + X[:, -1] / 2 + rng.normal(0, 0.2, row_count)


def make_multitarget_data(row_count=100, target_count=3, seed=0):
    """Targets that are different noisy functions of the rows. The seed changes only the rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    directions = np.random.default_rng(100).normal(0, 0.5, (4, target_count))
    return X, np.sin(X @ directions) + rng.normal(0, 0.3, (row_count, target_count))


def make_multilabel_data(row_count=100, label_count=3, seed=0):
    X, Y = make_multitarget_data(row_count, label_count, seed)
    return X, (np.linspace(0, 0.8, label_count) < Y).astype(int)


def make_data_for_estimator(name, row_count=100, seed=0):
    return (
        make_regression_data(row_count, seed=seed)
        if "SVR" in name
        else make_classification_data(row_count, seed=seed)
    )


def compute_scores(model, X):
    return model.decision_function(X) if hasattr(model, "decision_function") else model.predict(X)


KERNEL_ESTIMATORS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "SVDD"]
