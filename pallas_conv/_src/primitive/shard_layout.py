"""Says along which dimensions each of a call's arrays can be split among devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_conv._src.primitive.call import Call, Role
from pallas_conv._src.spec.elementwise import ChannelSums, PixelSums, Reduction


class Array(NamedTuple):
    """This is an argument or a result of the primitive."""

    role: Role
    shape: tuple[int, ...]
    dimensions: dict[str, int]  # of its "batch" and its "features", if it has them


def splits_only_batch(call: Call) -> bool:
    """Says whether it has work that may mix the features, such as a join or a gate."""
    return bool(call.input_work or call.epilogue.stats)


def dimensions(call: Call, role: Role) -> dict[str, int]:
    """Returns the dimension in which an array has each part that can be split."""
    outer, inner = call.dimensions(role)[:2]
    found = {"features": outer} if role == "w" else {"batch": outer, "features": inner}
    if splits_only_batch(call) or (role == "x" and call.problem.groups == 1):
        del found["features"]
    return found


def summed_parts(call: Call) -> tuple[str, ...]:
    """Returns the parts that the result lacks, so that each shard has only a partial sum."""
    kept = dimensions(call, call.roles[-1])
    return tuple(part for part in ("batch", "features") if part not in kept)


def arguments(call: Call, arrays: Sequence[Any]) -> list[Array]:
    """Describes the primitive's arguments. An operand lies like the array that it works on."""
    named = call.inputs(range(len(arrays)))
    lhs_operands, rhs_operands = named.prologue_operands
    groups = (named.lhs, lhs_operands), (named.rhs, rhs_operands), named.operands
    pairs = zip(call.roles, groups, strict=True)
    roles = {number: role for role, group in pairs for number in jax.tree.leaves(group)}
    return [_array(call, roles[number], array.shape) for number, array in enumerate(arrays)]


def results(call: Call) -> list[Array]:
    """Describes the primitive's results, in the order of `Call.result_types`."""
    lhs, _, result = call.roles
    roles = [result] * len(call.result_dtypes) if call.epilogue.stores_result else []
    if call.stores_input:
        roles.append(lhs)
    found = [_array(call, role, call.shape(role)) for role in roles]
    for reduction, (shape, _) in zip(call.epilogue.stats, call.stats_types, strict=True):
        found.append(Array(result, shape, _dimensions_of_stats(reduction)))
    return found


def leaders[T](call: Call, arguments: Sequence[T], results: Sequence[T]) -> tuple[T, T, T]:
    """Picks what stands for each of `call.roles`: the first part of each input, and a result."""
    first_of_rhs = jax.tree.leaves(call.inputs(range(len(arguments))).rhs)[0]
    return arguments[0], arguments[first_of_rhs], results[0]


def _array(call: Call, role: Role, shape: Sequence[int]) -> Array:
    long = {part: i for part, i in dimensions(call, role).items() if shape[i] != 1}
    return Array(role, tuple(shape), long)


def _dimensions_of_stats(reduction: Reduction) -> dict[str, int]:
    match reduction:
        case PixelSums(per_image=False):
            return {}
        case PixelSums() | ChannelSums():  # which stack their sums along a first axis
            return {"batch": 1}
    return {"batch": 0}
