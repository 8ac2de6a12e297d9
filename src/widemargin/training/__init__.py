"""Each SVM as a dual problem: merged rows, class splits, folds, grids and calibration."""
