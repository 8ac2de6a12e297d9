"""Inference of each column's kind, and its encoding as features."""
