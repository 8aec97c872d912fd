"""The timer's bookkeeping, with JAX's own profiler running on a stand-in for CUPTI."""

import itertools
import types
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax.experimental.mosaic.gpu import profiler

from pallas_conv._src.tools import timing


class FakeCupti:
    def __init__(self):
        self.kernels, self.calls = [], []

    def function(self, name, *milliseconds):
        """A function that launches one kernel for each of these times."""

        def launch():
            self.calls.append(name)
            self.kernels += [(name, time) for time in milliseconds]

        def function(x):
            jax.debug.callback(launch)
            return x + 1

        return function

    def _cupti_init(self, *_):
        jax.effects_barrier()
        self.kernels = []

    def _cupti_get_timings(self, *_):
        jax.effects_barrier()
        return self.kernels


class TimingTest(parameterized.TestCase):
    def setUp(self):
        self.cupti = FakeCupti()
        library = types.SimpleNamespace(_mosaic_gpu_ext=self.cupti)
        self.enter_context(mock.patch.object(profiler, "mosaic_gpu_lib", library))
        self.x = jnp.ones(2)

    @parameterized.parameters(1, 3)
    def test_sums_every_kernel_of_a_call(self, max_calls):
        functions = [
            self.cupti.function("plain", 0.25, 0.5),
            jax.jit(self.cupti.function("jitted", 0.125)),
            jax.jit(self.cupti.function("compiled", 1.0, 2.0)).lower(self.x).compile(),
        ]
        times = timing.kernel_microseconds(functions, self.x, max_calls=max_calls)
        self.assertEqual(times, [750, 125, 3000])

    def test_functions_take_turns_and_slow_ones_run_less(self):
        functions = [self.cupti.function("fast", 0.1), self.cupti.function("slow", 30.0)]
        timing.kernel_microseconds(functions, self.x, rounds=4)
        turns = [name for name, _ in itertools.groupby(self.cupti.calls)]
        self.assertGreaterEqual(turns.count("slow"), 3)
        self.assertLess(self.cupti.calls.count("slow"), self.cupti.calls.count("fast") / 3)

    def test_another_librarys_work_is_not_traced_and_is_waited_for(self):
        started = []

        def wait():
            self.cupti.kernels += [("foreign", 0.5) for _ in started]
            started.clear()

        launch = timing.Launch(lambda: started.append(1), wait)
        self.assertEqual(timing.kernel_microseconds([launch]), [500])

    def test_a_function_without_kernels_is_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "no kernel"):
            timing.kernel_microseconds([self.cupti.function("idle")], self.x)
