"""scikit-learn's contract: parameters, validation and fitted attributes."""
