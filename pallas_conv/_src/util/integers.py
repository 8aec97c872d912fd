"""Arithmetic on sizes."""


def cdiv(size: int, step: int) -> int:
    """Divides, and rounds up."""
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
