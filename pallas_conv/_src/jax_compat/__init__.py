"""Holds every private name of JAX that the package uses, and every fork between its versions."""
