"""Crammer and Singer's multiclass SVM, which trains the functions of all classes jointly."""
