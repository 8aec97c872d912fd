"""A layer inside each construct that holds a function."""

import jax
from jax import lax
from small_layers import B, conv, layer


def _custom_vjp(x, w, b):
    f = jax.custom_vjp(layer)
    f.defvjp(lambda *a: (layer(*a), a), lambda a, g: jax.vjp(layer, *a)[1](3 * g))
    return f(x, w, b)


def _custom_jvp(x, w, b):
    f = jax.custom_jvp(layer)
    f.defjvp(lambda a, t: (layer(*a), 3 * conv(t[0], a[1]) + conv(a[0], t[1]) + t[2]))
    return f(x, w, b)


def _shard_map(x, w, b):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("i"), jax.P(), jax.P()), "out_specs": jax.P("i")}
    return jax.shard_map(lambda *a: lax.psum(1, "i") * layer(*a), mesh=mesh, **specs)(x, w, b)


def _scan(x, w, b):
    closes_over_an_array = jax.jit(lambda x: layer(x, w, b) * B)
    return lax.scan(lambda x, _: (closes_over_an_array(x), x.sum()), x, length=2)


NESTINGS = {
    "jit": lambda x, w, b: jax.jit(jax.nn.relu)(jax.jit(conv)(x, w) + b),
    "scan": _scan,
    "cond": lambda *a: lax.cond(a[0].sum() > 0, layer, lambda *a: layer(*a) * 2, *a),
    "checkpoint": jax.checkpoint(layer),
    "vmap": lambda x, w, b: jax.vmap(lambda x: layer(x[None], w, b)[0])(x),
    "custom_vjp": _custom_vjp,
    "custom_jvp": _custom_jvp,
    "shard_map": _shard_map,
}
