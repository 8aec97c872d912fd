"""Helpers that know nothing of convolutions."""
