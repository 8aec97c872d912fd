"""ResNet and the diffusion U-Net for inference in PyTorch, built from their Flax twins' weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

type Weights = Mapping[str, Any]  # a Flax module's, by the names of its parts


def _loaded(layer: nn.Module, **arrays: np.ndarray) -> nn.Module:
    layer.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return layer


def _conv(params: Weights, stride: int = 1, padding: int | None = None) -> nn.Module:
    size, _, channels, features = params["kernel"].shape
    padding = size // 2 if padding is None else padding
    layer = nn.Conv2d(channels, features, size, stride, padding, bias="bias" in params)
    bias = {"bias": params["bias"]} if "bias" in params else {}
    return _loaded(layer, weight=params["kernel"].transpose(3, 2, 0, 1), **bias)


def _dense(params: Weights) -> nn.Module:
    bias = params["bias"].ravel()  # attention's have an axis for its one head
    weight = params["kernel"].reshape(-1, len(bias)).T
    return _loaded(nn.Linear(weight.shape[1], len(bias)), weight=weight, bias=bias)


def _group_norm(params: Weights) -> nn.Module:
    layer = nn.GroupNorm(32, len(params["scale"]), eps=1e-6)  # Flax's defaults
    return _loaded(layer, weight=params["scale"], bias=params["bias"])


def _conv_norm(params: Weights, batch_stats: Weights, number: int, stride: int = 1) -> nn.Module:
    affine, moments = params[f"BatchNorm_{number}"], batch_stats[f"BatchNorm_{number}"]
    norm = _loaded(
        nn.BatchNorm2d(len(affine["scale"])),
        weight=affine["scale"],
        bias=affine["bias"],
        running_mean=moments["mean"],
        running_var=moments["var"],
    )
    return nn.Sequential(_conv(params[f"Conv_{number}"], stride), norm)


class Bottleneck(nn.Module):
    def __init__(self, params: Weights, batch_stats: Weights, stride: int) -> None:
        super().__init__()
        self.narrow = _conv_norm(params, batch_stats, 0)
        self.middle = _conv_norm(params, batch_stats, 1, stride)
        self.widen = _conv_norm(params, batch_stats, 2)
        projects = "Conv_3" in params
        self.shortcut = _conv_norm(params, batch_stats, 3, stride) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = functional.relu(self.narrow(x))
        y = functional.relu(self.middle(y))
        return functional.relu(self.shortcut(x) + self.widen(y))


class ResNet(nn.Module):
    def __init__(self, twin: Any, variables: Weights) -> None:
        super().__init__()
        params, batch_stats = variables["params"], variables["batch_stats"]
        self.stem = _conv_norm(params, batch_stats, 0, stride=2)
        self.blocks = nn.Sequential()
        for stage, depth in enumerate(twin.depths):
            for block in range(depth):
                name, stride = f"Bottleneck_{len(self.blocks)}", 2 if stage and not block else 1
                self.blocks.append(Bottleneck(params[name], batch_stats[name], stride))
        self.classify = _dense(params["Dense_0"])

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(self.stem(x))
        x = functional.max_pool2d(x, 3, 2, ceil_mode=True)  # "SAME" pads an even side at its end
        return self.classify(self.blocks(x).mean((2, 3)))


class Attention(nn.Module):
    """With its residual."""

    def __init__(self, norm: Weights, params: Weights) -> None:
        super().__init__()
        self.norm = _group_norm(norm)
        self.inputs = nn.ModuleList(_dense(params[name]) for name in ("query", "key", "value"))
        self.output = _dense(params["out"])

    def forward(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        tokens = self.norm(x).permute(0, 2, 3, 1).reshape(images, 1, -1, channels)  # one head
        query, key, value = (layer(tokens) for layer in self.inputs)
        y = self.output(functional.scaled_dot_product_attention(query, key, value))
        return x + y.reshape(images, height, width, channels).permute(0, 3, 1, 2)


class TimedBlock(nn.Module):
    def __init__(self, params: Weights) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                _group_norm(params[f"GroupNorm_{i}"]), nn.SiLU(), _conv(params[f"Conv_{i}"])
            )
            for i in range(2)
        )
        self.shift = _dense(params["Dense_0"])
        self.shortcut = _conv(params["Conv_2"]) if "Conv_2" in params else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.first(x) + self.shift(functional.silu(time))[:, :, None, None]
        return self.second(y) + self.shortcut(x)


class DiffusionUNet(nn.Module):
    def __init__(self, twin: Any, variables: Weights) -> None:
        super().__init__()
        params, levels = variables["params"], len(twin.widths)
        # Flax numbers a module's parts in the order in which they are made.
        convs = (params[f"Conv_{i}"] for i in range(len(params)))
        timed = (TimedBlock(params[f"TimedBlock_{i}"]) for i in range(len(params)))

        def blocks(count: int) -> nn.ModuleList:
            return nn.ModuleList([next(timed) for _ in range(count)])

        self.frequencies = twin.widths[0] // 2
        self.embed = nn.Sequential(_dense(params["Dense_1"]), nn.SiLU(), _dense(params["Dense_0"]))
        self.enter = nn.ModuleList([_conv(next(convs))])
        for _ in range(levels - 1):
            pad = nn.ZeroPad2d((0, 1, 0, 1))  # "SAME" pads an even side at its end
            self.enter.append(nn.Sequential(pad, _conv(next(convs), stride=2, padding=0)))
        self.down = nn.ModuleList(blocks(twin.blocks) for _ in range(levels))

        self.before_attention, self.after_attention = blocks(2)
        self.attention = Attention(params["GroupNorm_0"], params["MultiHeadDotProductAttention_0"])

        self.up = nn.ModuleList(blocks(twin.blocks + 1) for _ in range(levels))
        self.leave = nn.ModuleList()
        for _ in range(levels - 1):
            self.leave.append(nn.Sequential(nn.Upsample(scale_factor=2), _conv(next(convs))))
        last_norm = _group_norm(params["GroupNorm_1"])
        self.leave.append(nn.Sequential(last_norm, nn.SiLU(), _conv(next(convs))))

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        # In float32, as bfloat16 cannot tell one step from the next.
        angles = steps[:, None] * 1e-4 ** torch.linspace(0, 1, self.frequencies, device=x.device)
        time = self.embed(torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype))

        skips = []
        for enter, blocks in zip(self.enter, self.down, strict=True):
            x = enter(x)
            skips.append(x)
            for block in blocks:
                x = block(x, time)
                skips.append(x)

        x = self.after_attention(self.attention(self.before_attention(x, time)), time)

        for blocks, leave in zip(self.up, self.leave, strict=True):
            for block in blocks:
                x = block(torch.cat([x, skips.pop()], 1), time)
            x = leave(x)
        return x
