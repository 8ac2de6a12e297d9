"""Solvers that see the features themselves, so that K = X X' is never formed."""
