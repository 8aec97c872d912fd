"""A guess at XLA's time, by which "auto" leaves a layer to it."""

from pallas_conv._src.epilogue import Epilogue
from pallas_conv._src.problem import Problem


def is_faster(problem: Problem, epilogue: Epilogue, our_cycles: float) -> bool:
    return False
