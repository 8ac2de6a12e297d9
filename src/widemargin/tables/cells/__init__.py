"""Batches of cells, and the parsing of cells as text, numbers and dates."""
