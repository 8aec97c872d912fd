"""Sums a max pool's `dy` in place of its larger `dx`, which only hands each value to its argmax.

    sum(max_pool_gradient(dy, x))  →  sum(dy)

That is the gradient of the bias before the pool, and the kernel that makes `dy` can give it.
"""

from pallas_conv._src.accelerate.graph import Graph, Node, Replacement, replace
from pallas_conv._src.accelerate.options import Options
from pallas_conv._src.accelerate.reductions.pixels import PixelSum, pixel_sums, total


def sum_before_pools(graph: Graph, options: Options) -> Graph:
    return replace(graph, filter(None, map(_before_pool, pixel_sums(graph))))


def _before_pool(pixel_sum: PixelSum) -> Replacement | None:
    term = pixel_sum.term
    if cast := term.made_by("convert_element_type"):
        [term] = cast.inputs
    scatter = term.made_by("select_and_scatter_add")
    if scatter is None or scatter.inputs[0].is_literal or not _keeps_sums(scatter):
        return None
    dy = scatter.inputs[0]
    return pixel_sum.replaced([dy], lambda read: total(read(dy), pixel_sum.per_image))


def _keeps_sums(scatter: Node) -> bool:
    """Returns whether each window lies in one image and one channel, and has no padding.

    Padding counts as −∞, so it can win beside a NaN or a mask of −∞. That window's `dy` is dropped.
    """
    dy, x = scatter.inputs
    taps, padding = scatter.params["window_dimensions"], scatter.params["padding"]
    if any(taps[axis] != 1 or dy.shape[axis] != x.shape[axis] for axis in (0, -1)):
        return False
    return not any(edge for edges in padding for edge in edges)
