"""Each notebook runs from top to bottom. On a CPU it makes its own inputs small."""

import functools
import json
from pathlib import Path

import harness
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from test_resnet18 import CLASSES, random_weights

from colab.run import run

FOLDER = Path(__file__).parents[2] / "colab"


@pytest.mark.slow
def test_quick_start(tmp_path, monkeypatch):
    # One narrow block stands in for the download.
    kept = ("conv1", "bn1", "layer2.0", "fc")
    weights = {name: w for name, w in random_weights((8, 16)).items() if name.startswith(kept)}
    (tmp_path / "weights").mkdir()
    safetensors.numpy.save_file(weights, tmp_path / "weights/resnet18.safetensors")
    labels = {"id2label": {str(i): f"class {i}" for i in range(CLASSES)}}
    (tmp_path / "weights/imagenet_classes.json").write_text(json.dumps(labels))
    monkeypatch.chdir(tmp_path)

    variables = run(FOLDER / "quick_start.ipynb", tmp_path)
    before, after = (np.float32(chances) for chances in variables["chances"].values())
    np.testing.assert_allclose(after, before, atol=8 * float(jnp.finfo(variables["dtype"]).eps))
    assert len(variables["times"]) == 4
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.slow
def test_benchmark(tmp_path):
    variables = run(FOLDER / "benchmark.ipynb", tmp_path)
    assert variables["speedups"].keys() == variables["LAYERS"].keys()
    assert len(list(tmp_path.glob("*.png"))) == 1


@pytest.mark.slow
def test_how_it_works(tmp_path):
    variables = run(FOLDER / "how_it_works.ipynb", tmp_path)  # it checks each result itself
    on_gpu = functools.partial(variables["my_conv"], interpret=False)
    harness.assert_lowers_to_a_kernel(on_gpu, variables["x"], variables["w"])
    assert len(list(tmp_path.glob("*.png"))) == 4
