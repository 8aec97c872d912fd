"""`python -m benchmarks`: single layers of real models, beside XLA."""
