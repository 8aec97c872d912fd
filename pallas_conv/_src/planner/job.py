"""Makes all the processes of a multi-host job take the same tuned plans.

Their programs must be the same, but each host has its own tuning file. So the first process to plan
an operation puts its own entry, or the lack of one, in the job's store, and every process takes
that. None waits for another.
"""

import contextlib
import hashlib
import json
from typing import Any

import jax

from pallas_conv._src.jax_compat import private
from pallas_conv._src.planner import entries
from pallas_conv._src.planner.entries import Choice
from pallas_conv._src.util.warnings import warn

_TIMEOUT_MILLISECONDS = 60_000


def agreed(spec: Any, own: tuple[Choice, ...]) -> tuple[Choice, ...]:
    """Returns the choices that the whole job takes, given this process's `own`."""
    if not private.distributed:  # so they can agree only on having no entry
        return own if jax.process_count() == 1 else ()
    state = private.distributed.global_state
    if state.client is None or state.num_processes == 1:
        return own
    key = f"pallas_conv/{hashlib.sha256(entries.key_of(spec).encode()).hexdigest()}"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # if another process was first
        state.client.key_value_set(key, json.dumps([choice.as_json() for choice in own]))
    first = state.client.blocking_key_value_get(key, _TIMEOUT_MILLISECONDS)
    choices = tuple(map(Choice.from_json, json.loads(first)))
    if choices != own:
        warn(
            "the processes of this job have different tuning entries, so each layer takes the one "
            "that it was first planned with. Give every host the same tuning file"
        )
    return choices
