"""The timer that queues launches behind a pause, on a simulated GPU and on a real one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_conv._src.measure import clock, queued
from pallas_conv._src.measure.timing import Launch


class Simulation:
    """This is a host, which takes 80 µs to start a program, and a GPU whose clock soon wraps.

    A busy host is late for one start in twenty, by up to three milliseconds.
    """

    def __init__(self, is_busy, seed):
        self.now = self.gpu_is_free_at = 2**31 - 5000
        self.is_busy, self.rng = is_busy, np.random.default_rng(seed)

    def start(self, microseconds):
        self.now += 80 + self.is_busy * max(0, self.rng.integers(-57_000, 3000))
        began = max(self.now, self.gpu_is_free_at)
        self.gpu_is_free_at = began + microseconds
        return np.array([began, self.gpu_is_free_at]).astype(np.int32)

    def device_get(self, arrays):
        self.now = max(self.now, self.gpu_is_free_at)
        return arrays


def simulated(times, monkeypatch, is_busy=False, seed=0):
    simulation = Simulation(is_busy, seed)
    monkeypatch.setattr(queued, "perf_counter", lambda: simulation.now / 1e6)
    monkeypatch.setattr(clock, "pause", lambda length: simulation.start(int(length[0])))
    monkeypatch.setattr(jax, "device_get", simulation.device_get)
    launches = [Launch(functools.partial(simulation.start, time)) for time in times]
    return queued.microseconds(launches, gpu=None)


TIMES = [[3, 8, 2], [46, 39], [300, 20], [300, 260, 400], [5000, 20_000]]


@pytest.mark.parametrize("times", TIMES)
def test_it_finds_the_gpus_time_however_slow_the_host_is(times, monkeypatch):
    assert simulated(times, monkeypatch) == times


@pytest.mark.parametrize("times", TIMES)
def test_a_busy_host_seldom_lengthens_a_time_and_never_shortens_one(times, monkeypatch):
    found = np.array([simulated(times, monkeypatch, True, seed) for seed in range(100)])
    assert (found >= times).all()
    assert (found > times).mean() < 0.05


@pytest.mark.gpu
def test_a_pause_lasts_as_long_as_it_was_asked_to():
    first, second = (clock.pause(jnp.int32([length])) for length in (300, 0))
    assert first[1] - first[0] >= 300
    assert second[0] - first[1] >= 0


@pytest.mark.gpu
def test_on_the_gpu_it_gives_a_time_for_each_launch():
    launches = [Launch(functools.partial(f, jnp.ones(2**26))) for f in (jnp.sin, jnp.sum)]
    for launch in launches:
        launch.start()
    assert [time > 0 for time in queued.microseconds(launches, jax.devices()[0])] == [True] * 2
