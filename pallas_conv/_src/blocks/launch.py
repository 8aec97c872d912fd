"""Launches a kernel, on the GPU or in the interpreter, with the resources that it names."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import custom_batching, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_conv._src.blocks import interpreter, smaller_host
from pallas_conv._src.blocks.canonical import canonical
from pallas_conv._src.jax_compat.settings import kernel_settings

CTA_AXIS = "block"
WARPGROUP_AXIS = "warpgroup"
_INTERPRETED_CTAS = 2  # they run one after another there, so more would only cost time


class Launch(NamedTuple):
    """This is what a kernel asks of the GPU."""

    resources: Sequence[Any]
    ctas: int
    warpgroups: int
    capability: str | None = None  # whose instructions Mosaic may use, if not the attached GPU's


_interpreting = contextvars.ContextVar("interpreting", default=False)
_listed = contextvars.ContextVar[list[Launch] | None]("listed", default=None)


def interpreting() -> bool:
    """Says whether the kernel is being traced for the interpreter. Only building blocks may ask."""
    return _interpreting.get()


@contextlib.contextmanager
def listed_launches() -> Iterator[list[Launch]]:
    """Makes a dry run: a launch is only listed, and its resources check themselves."""
    launches: list[Launch] = []
    token = _listed.set(launches)
    try:
        yield launches
    finally:
        _listed.reset(token)


class Resource:
    """A resource is made before the launch, and holds memory inside the kernel.

    The attributes named in `parts` hold input arrays, output types and scratch types, or
    functions that `launch` calls to get them. The kernel receives a copy with refs in their place.
    """

    parts: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._split, cls._join)

    def _split(self) -> tuple[list[Any], Self]:
        return [getattr(self, name) for name in self.parts], self

    def _join(self, parts: Iterable[Any]) -> Self:
        joined = copy.copy(self)
        vars(joined).update(zip(self.parts, parts, strict=True))
        return joined


class Last(functools.partial[Any]):
    """This marks scratch that lies after all the rest, so that it moves no ring in memory."""


class Overwrite(NamedTuple):
    """Makes a launch do nothing but return `outputs`, unless it is `needed`.

    The kernel itself decides: XLA's own conditional would make the host wait for the GPU.
    """

    needed: jax.Array
    outputs: Sequence[jax.Array]


def launch(
    body: Callable[..., None],
    *resources: Any,
    blocks: int,
    warpgroups: int,
    name: str = "kernel",
    interpret: bool = False,
) -> tuple[jax.Array, ...]:
    """Runs `body(*resources)` in `blocks` CTAs of `warpgroups`, and returns its outputs.

    `resources` are `Window`s, `Buffer`s and `Ring`s, or pytrees of them. Among them an array is an
    input, a `jax.ShapeDtypeStruct` an output, and `plgpu.SMEM` or `plgpu.Barrier` scratch.
    The grid is persistent: `body` must be right for any number of CTAs.
    """
    if blocks < 1 or not 1 <= warpgroups <= 8:
        raise ValueError(f"blocks must be positive, warpgroups 1 to 8; got {blocks}, {warpgroups}")
    return launch_with(body, Launch(resources, blocks, warpgroups), name, interpret)


def launch_with(
    body: Callable[..., None],
    request: Launch,
    name: str,
    interpret: bool,
    *,
    overwrite: Overwrite | None = None,
    min_ctas: int = 1,
) -> tuple[jax.Array, ...]:
    """Does what `launch` does, and can `overwrite` outputs, or give the body `min_ctas`."""
    resources, ctas, warpgroups, capability = request
    with _tracing(interpret):
        leaves, tree = jax.tree.flatten(resources)
        is_last = [isinstance(leaf, Last) for leaf in leaves]
        leaves = [leaf() if callable(leaf) else leaf for leaf in leaves]
    inputs = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
    outputs = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
    scratch = [i for i in range(len(leaves)) if i not in inputs + outputs and leaves[i] is not None]
    scratch.sort(key=is_last.__getitem__)
    if (launches := _listed.get()) is not None:
        launches.append(request)
        return tuple(lax.empty(leaves[i].shape, leaves[i].dtype) for i in outputs)

    def kernel(*refs: Any) -> None:
        by_leaf = dict(zip(inputs + outputs + scratch, refs, strict=True))
        with _tracing(interpret):
            body(*jax.tree.unflatten(tree, map(by_leaf.get, range(len(leaves)))))

    call = functools.partial(
        plgpu.kernel,
        scratch_types=[leaves[i] for i in scratch],
        grid=(min(ctas, max(min_ctas, _INTERPRETED_CTAS)) if interpret else ctas,),
        grid_names=(CTA_AXIS,),
        num_threads=warpgroups,
        thread_name=WARPGROUP_AXIS,
        kernel_name=name.replace(".", "_"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter.params() if interpret else None,
    )
    arrays = [jnp.asarray(leaves[i]) for i in inputs]
    run = call(kernel, out_type=[leaves[i] for i in outputs])
    if interpret:
        run = functools.partial(interpreter.call, run)
        if overwrite:
            kept = list(overwrite.outputs)
            return tuple(lax.cond(overwrite.needed, run, lambda *_: kept, *arrays))
        return tuple(run(*arrays))
    if overwrite:

        def run_in_place(needed: jax.Array, *rest: jax.Array) -> tuple[jax.Array, ...]:
            inputs, outputs = list(rest[: len(arrays)]), rest[len(arrays) :]
            with _instructions_of(capability):
                return _in_place(call, kernel, inputs, Overwrite(needed, outputs))

        launcher = smaller_host.for_target(run_in_place)
        return tuple(launcher(overwrite.needed, *arrays, *overwrite.outputs))

    def run_on_own_buffers(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        with _instructions_of(capability):
            results = run(*_own_buffers(arrays))
        return _results(results)

    launcher = smaller_host.for_target(run_on_own_buffers)
    return tuple(custom_batching.sequential_vmap(launcher)(*arrays))  # a loop over slices too


@dataclasses.dataclass(frozen=True, slots=True)
class _InstructionSet(jax.sharding.AbstractDevice):
    compute_capability: str


def _instructions_of(capability: str | None) -> contextlib.AbstractContextManager[Any]:
    """Names Mosaic's instruction set. It would take the attached GPU's, or else an H100's."""
    if capability is None:
        return contextlib.nullcontext()
    mesh = jax.sharding.get_abstract_mesh()
    device = _InstructionSet(f"compute capability {capability}", None, "cuda", capability)
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device))


def _results(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return _own_buffers([*map(canonical, arrays[:1]), *arrays[1:]])


def _own_buffers(arrays: Iterable[jax.Array]) -> tuple[jax.Array, ...]:
    """Keeps XLA from giving a kernel a pointer into a larger array, in place of a slice of it.

    That pointer may be misaligned, and a slice that is read and then updated would be both input
    and output. An array that is no slice has its own buffer already, so for it this costs nothing.
    """
    # XLA can look through a barrier on a tuple, so each array has its own.
    return tuple(lax.optimization_barrier(array) for array in arrays)


@contextlib.contextmanager
def _tracing(interpret: bool) -> Iterator[None]:
    token = _interpreting.set(interpret)
    try:
        with kernel_settings():
            yield
    finally:
        _interpreting.reset(token)


def _in_place(
    call: Callable[..., Any],
    kernel: Callable[..., None],
    inputs: list[jax.Array],
    overwrite: Overwrite,
) -> tuple[jax.Array, ...]:
    def guarded(needed: Any, *refs: Any) -> None:
        pl.when(needed[0] != 0)(lambda: kernel(*refs))

    def launch_on(outputs: Sequence[Any]) -> None:
        call(guarded)(*_own_buffers([jnp.int32(overwrite.needed)[None], *inputs]), *outputs)

    return _results(pl.run_state(launch_on)(list(_own_buffers(overwrite.outputs))))
