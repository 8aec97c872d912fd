"""Two processes of one job, on loopback, whose tuning files differ."""

import os
import socket
import subprocess
import sys

import pytest
from plans import ranked
from problems import layer

from pallas_conv._src.planner import entries, tuning
from pallas_conv._src.spec import device

PROCESS = """
import hashlib, sys
import jax, jax.numpy as jnp, pallas_conv

port, rank, first = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
jax.devices()  # which waits for the other process
x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 100, 64), (3, 1, 64)])
layer = lambda x, w: pallas_conv.conv(x, w, groups=64, algorithm="direct")
for turn in (first, 1 - first):
    if turn == rank:
        text = jax.jit(layer).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    jax._src.distributed.global_state.client.wait_at_barrier(f"turn {turn}", 100_000)
[plan] = pallas_conv.explain(layer, x, w, device="H100")
print(hashlib.sha256(text.encode()).hexdigest(), "tuning cache" in plan.reason)
"""


# The CPU stands for an A100, XLA for its kernels, and each host finds another plan the fastest.
MEASURING = """
import dataclasses, sys
import jax, jax.numpy as jnp, pallas_conv
from pallas_conv._src.compile.operation import OPERATIONS
from pallas_conv._src.measure import queued
from pallas_conv._src.planner.plan import Plan
from pallas_conv._src.primitive.call import Call
from pallas_conv._src.primitive.run import run
from pallas_conv._src.spec import device

port, rank, first = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
jax.devices()
barrier = lambda name: jax._src.distributed.global_state.client.wait_at_barrier(name, 100_000)

def stand_in(plan, platforms, call, *arrays, in_trial=False):
    [y] = run(Plan(plan.spec), platforms, call, *arrays)
    return [jnp.minimum(y, 512) if plan.kernel else y]

def microseconds(launches, gpu):
    barrier("both are measuring")
    return [100, 200, 300] if rank else [300, 200, 100]

OPERATIONS[Call] = dataclasses.replace(OPERATIONS[Call], run=stand_in)
queued.microseconds = microseconds
device.current = lambda platform=None: device.named("A100")
device.attached_as = lambda target: jax.local_devices()[0]
x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2, 8, 8, 64), (3, 3, 64, 64)])
[before] = pallas_conv.explain(pallas_conv.conv, x, w)
barrier("both have explained")
text = jax.jit(lambda x, w: pallas_conv.conv(x, w)).trace(x, w).lower(lowering_platforms=("cuda",))
[after] = pallas_conv.explain(pallas_conv.conv, x, w)
print("minimum" in text.as_text(), after.algorithm, after.reason, sep="|")
"""


def run_job(script, first, tmp_path):
    """Returns each process's last line, and its warnings."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start(rank):
        command = [sys.executable, "-c", script, *map(str, (port, rank, first))]
        changes = {"JAX_PLATFORMS": "cpu", "PALLAS_CONV_CACHE_DIR": str(tmp_path / str(rank))}
        changes |= {"no_grpc_proxy": "127.0.0.1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | changes, text=True, **pipes)

    printed, warned = zip(
        *(each.communicate(timeout=200) for each in [start(0), start(1)]), strict=True
    )
    last = [
        text.splitlines()[-1] if text else error
        for text, error in zip(printed, warned, strict=True)
    ]
    return last, warned


@pytest.mark.parametrize("first", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.hopper
def test_every_process_lowers_the_same_program(first, tmp_path):
    unusual = ranked(layer((8, 100, 64), 64, groups=64), "direct", target=device.H100)[20]
    tuning.save(tmp_path / "0" / "tuning.json", entries.from_plans([unusual]))  # on one host
    last, warned = run_job(PROCESS, first, tmp_path)
    assert last[0] == last[1]
    assert last[0].endswith(str(first == 0))
    assert ["different tuning entries" in text for text in warned] == [first == 1, first == 0]


@pytest.mark.slow
def test_hosts_that_measure_a_layer_differently_take_and_keep_one_result(tmp_path):
    last, warned = run_job(MEASURING, 0, tmp_path)
    assert last[0] == last[1]
    has_kernel, algorithm, reason = last[0].split("|")
    assert (has_kernel, "tuning cache" in reason) == (str(algorithm != "xla"), True)
    assert (tmp_path / "0/tuning.json").read_text() == (tmp_path / "1/tuning.json").read_text()
    assert not any("pallas_conv" in text for text in warned)
