"""Hundreds of layers from real networks, on which the cost model is fitted and checked."""
