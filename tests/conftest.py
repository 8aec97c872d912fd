import gc
import os
import pathlib
import shutil

# Both NumPy and JAX read these as they start. Several test processes share the cores and the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("PALLAS_CONV_DETECT_RACES", "1")
# The arrays are tiny, so on a CPU the time goes into compiling. A GPU keeps the usual compiler.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Not the developer's own tuning cache, but a folder that holds none.
os.environ["PALLAS_CONV_CACHE_DIR"] = str(pathlib.Path(__file__).parent)

import pytest

pytest.register_assert_rewrite("harness", "plans", "problems")


def pytest_configure(config):
    gc.set_threshold(100_000)  # tracing makes millions of objects, which JAX's caches keep alive
    config.addinivalue_line("markers", "gpu: too large to interpret, so it needs a Hopper GPU")
    # Every kernel and block needs a case without this mark, since they use JAX's private parts.
    config.addinivalue_line("markers", "slow: CI runs it on the newest jax, but not on the oldest")


def pytest_runtest_setup(item):
    from pallas_conv._src import device

    if item.get_closest_marker("gpu") and not device.current().hopper:
        pytest.skip("needs a Hopper GPU")
