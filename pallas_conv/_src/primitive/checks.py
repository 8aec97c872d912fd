"""The primitive under `checkify`, which must see each operation that a kernel would hide."""

import functools
from typing import Any

import jax
from jax.experimental import checkify

from pallas_conv._src.jax_compat.private import checkify as rules
from pallas_conv._src.primitive import derivatives, primitive
from pallas_conv._src.primitive.call import Call


def _check(context: Any, error: Any, enabled: Any, *arrays: jax.Array, call: Call) -> Any:
    if call.is_bilinear or enabled.isdisjoint(checkify.float_checks):
        return rules.nan_error_check(primitive.conv_p, context, error, enabled, *arrays, call=call)
    plain = functools.partial(derivatives.unfused, call, arrays, range(len(arrays)))
    return rules.checkify_jaxpr(context, jax.make_jaxpr(plain)(*arrays), enabled, error, *arrays)


if rules:
    rules.error_checks[primitive.conv_p] = _check
