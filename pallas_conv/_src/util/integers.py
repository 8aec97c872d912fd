"""Arithmetic on sizes."""


def cdiv(size: int, step: int) -> int:
    """Division, rounded up."""
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
