"""Exact rewrites of a problem into one that a kernel takes, by XLA operations around it."""
