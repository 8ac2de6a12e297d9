"""From a table's columns to a tuned model, and its report."""
