"""Optimality certificates: bounds on a fitted model's distance from the optimum."""
