"""Models and data outside the process: the model file, LIBSVM's files, ONNX and scikit-learn."""
