"""Narrow random weights for a ResNet-18, in place of the download."""

import numpy as np

CLASSES = 10


def random_weights(widths=(8, 16, 24, 32)):
    """Named and laid out as in PyTorch."""
    rng = np.random.default_rng(0)
    weights = {"fc.weight": rng.normal(size=(CLASSES, widths[-1])), "fc.bias": rng.random(CLASSES)}

    def add(conv, norm, channels, features, taps):
        shape = (features, channels, taps, taps)
        weights[f"{conv}.weight"] = rng.normal(size=shape) / (taps * channels**0.5)
        for name in ("weight", "running_var"):
            weights[f"{norm}.{name}"] = rng.uniform(0.5, 1.5, features)
        for name in ("bias", "running_mean"):
            weights[f"{norm}.{name}"] = rng.normal(0, 0.3, features)

    channels = widths[0]
    add("conv1", "bn1", 3, channels, 7)
    for stage, width in enumerate(widths, start=1):
        for name in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{name}.conv1", f"{name}.bn1", channels, width, 3)
            add(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            if channels != width:
                add(f"{name}.downsample.0", f"{name}.downsample.1", channels, width, 1)
            channels = width
    return {name: array.astype(np.float32) for name, array in weights.items()}
