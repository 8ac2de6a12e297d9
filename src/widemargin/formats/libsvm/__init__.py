"""LIBSVM's text files: data, models and scaling ranges."""
