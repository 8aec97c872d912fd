"""`python -m benchmarks.train`: a network trained on the kernels."""
