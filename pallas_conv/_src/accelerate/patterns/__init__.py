"""Recognises what JAX and its libraries spell in several nodes. Each file knows one spelling."""
