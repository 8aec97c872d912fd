"""Keeps an exported kernel loadable by later releases of JAX.

Mosaic GPU's format is versioned, but LLVM's loop annotation inside it is not: MLIR writes that in
a binary form that changes between releases. Its text does not, so an export holds the text.
"""

import hashlib
import io
import re
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

LOOP_ANNOTATION = "loop_annotation"


def portable(result: jax.Array) -> jax.Array:
    """`result` itself, which a kernel has just returned. In an export, that kernel is rewritten."""
    return _portable_p.bind(result)


def _lower(ctx: Any, result: Any) -> list[Any]:
    if ctx.module_context.lowering_parameters.for_export:
        attributes = result.owner.attributes
        config = {entry.name: entry.attr for entry in attributes["mhlo.backend_config"]}
        kernel = _with_annotations_as_text(config["module"].value_bytes)
        config["module"] = ir.StringAttr.get(kernel)
        config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(kernel).digest())
        attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return [result]


def _with_annotations_as_text(kernel: bytes) -> bytes:
    def to_text(op: ir.Operation) -> ir.WalkResult:
        if LOOP_ANNOTATION in op.attributes:
            text = str(op.attributes[LOOP_ANNOTATION]).removeprefix("#llvm.").encode()
            op.attributes[LOOP_ANNOTATION] = ir.OpaqueAttr.get("llvm", text, ir.NoneType.get())
        return ir.WalkResult.ADVANCE

    # jax 0.11 writes this attribute in an older spelling, which its Python side cannot read back.
    kernel = re.sub(rb"#gpu<dim ([xyz])>", rb"#gpu.dim<\1>", kernel)
    with mlir.make_ir_context() as context:
        context.load_all_available_dialects()
        context.allow_unregistered_dialects = True  # Mosaic's versioned names for its operations
        module, stream = ir.Module.parse(kernel), io.BytesIO()
        module.operation.walk(to_text)
        module.operation.write_bytecode(stream, desired_version=0)
    return stream.getvalue()


_portable_p = Primitive("portable")
_portable_p.def_impl(lambda result: result)
_portable_p.def_abstract_eval(lambda result: result)
# A cached rule would be lowered in a function of its own, apart from the kernel.
mlir.register_lowering(_portable_p, _lower, cacheable=False)
