"""What a kernel can take, whether or not that would pay."""

from pallas_conv._src.accelerate.graph import Node, Value
from pallas_conv._src.kernels.rewrites import padding
from pallas_conv._src.spec.dtypes import FLOATS
from pallas_conv._src.spec.problem import PaddingMode
from pallas_conv._src.util.shapes import long_axes

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
FREE_CONVERSIONS = ("broadcast_in_dim", "pvary", "convert_element_type")


def takes_epilogue(node: Node) -> bool:
    if not node.is_layer or not (call := node.call).is_bilinear or call.problem.computes == "dw":
        return False
    is_padded = call.problem.padding_mode != PaddingMode.ZEROS
    if call.problem.computes == "dx" and is_padded and not padding.is_cyclic(call.problem):
        return False  # the padding's share is added after the kernel
    order = call.order(call.roles[-1])
    return {call.problem.dtype, call.problem.out_dtype} <= FLOATS and list(order) == sorted(order)


def images_of(node: Node) -> list[Value]:
    """Returns the inputs of a bare, channels-last layer that can have a prologue."""
    if not node.is_layer or not (call := node.call).is_bilinear:
        return []
    if any(list(order := call.order(role)) != sorted(order) for role in call.roles):
        return []
    return [value for value, role in zip(node.inputs, call.roles, strict=False) if role != "w"]


def free_conversion(value: Value) -> Node | None:
    """Returns the value's producer, if that only repeats or widens an array, or converts a vector.

    A kernel does such work as it loads, and XLA would have to store its result.
    """
    node = value.made_by(*FREE_CONVERSIONS)
    if node is None or node.name != "convert_element_type":
        return node
    [source] = node.inputs
    widens = source.is_float and source.dtype.itemsize < value.dtype.itemsize
    is_float_vector = source.is_float and value.is_float and source.ndim == 1
    return node if widens or is_float_vector or not source.shape else None


def full_size_source(operand: Value, shape: tuple[int, ...]) -> Value | None:
    """Returns the array of this shape that a kernel would load for an operand, if it loads one."""
    while conversion := free_conversion(operand):
        operand = conversion.inputs[0]
    is_full_size = operand.shape == shape and len(long_axes(shape)) > 1
    return operand if is_full_size and not operand.is_literal else None
