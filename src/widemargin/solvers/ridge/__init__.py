"""Ridge regression, with a kernel or on the features."""
