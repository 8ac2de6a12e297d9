"""Minimising a problem. Nothing here knows of estimators, or of how a task splits into problems."""
