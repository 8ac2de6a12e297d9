"""Readers that turn files, data frames and dicts into batches of named columns."""
