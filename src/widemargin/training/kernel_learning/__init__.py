"""Learning a kernel's parameters from the cross-validation loss of kernel ridge fits."""
