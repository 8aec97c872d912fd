"""Rewrites a lowered kernel so that its bytes say only what it computes.

Mosaic GPU serialises a kernel with its source locations, so a blank line in the user's script would
change the program's key in JAX's cache. And its format is versioned, but LLVM's loop annotation in
it is not: MLIR's binary form for that changes between releases, while its text does not.
"""

import hashlib
import io
import re
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir

LOOP_ANNOTATION = "loop_annotation"
_DUMP_NAME = "mosaic_gpu.dump_basename"  # which counts the kernels that came before


def canonical(result: jax.Array) -> jax.Array:
    """Returns `result`, which a kernel has just made. Lowering this call rewrites that kernel."""
    return _canonical_p.bind(result)


def _lower(ctx: Any, result: Any) -> list[Any]:
    attributes = result.owner.attributes
    config = {entry.name: entry.attr for entry in attributes["mhlo.backend_config"]}
    kernel = _rewritten(config["module"].value_bytes)
    config["module"] = ir.StringAttr.get(kernel)
    config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(kernel).digest())
    attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return [result]


def _rewritten(kernel: bytes) -> bytes:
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
        if _DUMP_NAME in module.operation.attributes:  # the compiler then makes one up
            del module.operation.attributes[_DUMP_NAME]
        if not jax.config.values["jax_compilation_cache_include_metadata_in_key"]:
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        module.operation.write_bytecode(stream, desired_version=0)
    return stream.getvalue()


_canonical_p = Primitive("canonical")
_canonical_p.def_impl(lambda result: result)
_canonical_p.def_abstract_eval(lambda result: result)
# A cached rule would be lowered in a function of its own, apart from the kernel.
mlir.register_lowering(_canonical_p, _lower, cacheable=False)
