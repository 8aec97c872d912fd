"""Fetches ResNet-18's weights and class names once, and reads them from a folder after that."""

import json
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"  # the same ImageNet classes, which timm's files leave out


def weights(folder: Path) -> dict[str, np.ndarray]:
    path = _fetched(MODEL, "model.safetensors", folder / "resnet18.safetensors")
    return safetensors.numpy.load_file(path)


def class_names(folder: Path) -> list[str]:
    path = _fetched(CLASS_NAMES_FROM, "config.json", folder / "imagenet_classes.json")
    labels = json.loads(path.read_text())["id2label"]
    return [labels[str(index)].split(",")[0] for index in range(len(labels))]


def _fetched(repository: str, name: str, path: Path) -> Path:
    """Leaves one plain file, so that the folder can be copied to a machine with no network."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(huggingface_hub.hf_hub_download(repository, name, local_dir=scratch)).rename(path)
    return path
