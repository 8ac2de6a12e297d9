"""Drop-in replacements for `svm-train`, `svm-predict` and `svm-scale`.

Where LIBSVM's conventions differ from scikit-learn's, these commands follow LIBSVM. Each imports
the numerical libraries only after parsing its arguments, so that a usage error is reported at once.
"""
