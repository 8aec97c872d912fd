"""Holds the building blocks for every GPU since Ampere: `cp.async`, `ldmatrix` and `mma.sync`.

A CTA is one warpgroup, whose threads all copy and all compute. Several CTAs share an SM,
and hide each other's waits.
"""
