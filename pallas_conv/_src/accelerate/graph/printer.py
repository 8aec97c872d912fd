"""Prints a graph, one line for each node."""

from collections.abc import Iterable, Sequence

from pallas_conv._src.accelerate.graph.nodes import Node, Value

_SHORT_PARAMETERS = ("axes", "dimension", "permutation", "y")


def listing(arguments: Sequence[Value], nodes: Iterable[Node], outputs: Iterable[Value]) -> str:
    """Returns lines such as `%3: bf16[8,32,32,64] = add %1 %2`."""
    names = {value: f"%arg{i}" for i, value in enumerate(arguments)}

    def uses(values: Iterable[Value]) -> list[str]:
        return [names.get(value) or name(value) for value in values]

    def definitions(values: Sequence[Value]) -> str:
        types = (value.aval.str_short(short_dtypes=True) for value in values)
        return ", ".join(map("{}: {}".format, uses(values), types))

    lines = [f"graph({definitions(arguments)})"]
    for node in nodes:
        words = [definitions(node.outputs), "=", _operation(node), *uses(node.inputs)]
        lines.append("  " + " ".join(words))
    return "\n".join([*lines, " ".join(["  return", *uses(outputs)])])


def name(value: Value) -> str:
    """Returns `%` and the position of the value's producer, or else what kind of value it is."""
    if node := value.producer:
        index = f".{node.outputs.index(value)}" if len(node.outputs) > 1 else ""
        return f"%{node.position}{index}"
    if value.constant is None:
        return "(an argument)"
    is_number = value.is_literal and value.is_float and not value.shape
    return f"{float(value.array):g}" if is_number else "constant"


def _operation(node: Node) -> str:
    if node.is_layer:
        return f"{node.name}[{node.call.problem.computes}]"
    if node.is_call:
        inner = node.nested_names & {"pallas_conv"} or node.nested_names - {"jit"}
        return f"{node.name}[{' '.join(sorted(inner))}]"
    details = [f"{key}={node.params[key]}" for key in _SHORT_PARAMETERS if key in node.params]
    return f"{node.name}[{' '.join(details)}]" if details else node.name
