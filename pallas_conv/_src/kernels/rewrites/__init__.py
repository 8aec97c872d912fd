"""Rewrites a problem exactly into one that a kernel takes, by XLA operations around it."""
