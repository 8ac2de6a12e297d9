"""Approximation of a kernel model by a subset of its support vectors."""
