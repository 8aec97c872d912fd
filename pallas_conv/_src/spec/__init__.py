"""Describes what is to be computed, and on which device. All of it is frozen and hashable."""
