"""The stem and the first three stages of a pretrained ResNet-18, in flax linen, with a new head.

The weights are those of timm/resnet18.a1_in1k (Ross Wightman, Apache-2.0), a download of 47 MB.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, traverse_util
from safetensors.numpy import load_file

STAGES = {"layer1": 64, "layer2": 128, "layer3": 256}
CLASSES = 10


class ConvNorm(linen.Module):
    """Without a `norm`, a convolution with a bias, as is left after folding."""

    norm: Any
    width: int
    size: int
    stride: int = 1

    @linen.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        shape = self.width, (self.size, self.size), self.stride, self.size // 2
        x = linen.Conv(*shape, use_bias=self.norm is None, name="conv")(x)
        return self.norm(not training, momentum=0.9, name="norm")(x) if self.norm else x


class Stage(linen.Module):
    norm: Any
    width: int

    @linen.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for block in "01":
            stride = self.width // x.shape[-1]
            y = ConvNorm(self.norm, self.width, 3, stride, name=f"{block}.1")(x, training)
            y = ConvNorm(self.norm, self.width, 3, name=f"{block}.2")(linen.relu(y), training)
            if stride > 1:
                x = ConvNorm(self.norm, self.width, 1, stride, name=f"{block}.skip")(x, training)
            x = linen.relu(x + y)
        return x


class ResNet(linen.Module):
    """It computes in the dtype of its input and weights. The stem is frozen, statistics and all."""

    norm: Any

    @linen.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = linen.relu(ConvNorm(self.norm, 64, 7, 2, name="stem")(x, training=False))
        x = jax.lax.stop_gradient(linen.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))))
        for name, width in STAGES.items():
            x = Stage(self.norm, width, name=name)(x, training)
        return linen.Dense(CLASSES, name="head")(x.mean((1, 2))).astype(jnp.float32)


def load() -> tuple[Any, Any]:
    """The params and the running statistics, in float32."""
    with warnings.catch_warnings(action="ignore"):  # Its progress bar asks for ipywidgets.
        from huggingface_hub import hf_hub_download

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    sources: dict[tuple[str, ...], tuple[str, str]] = {("stem",): ("conv1", "bn1")}
    for stage, block in ((stage, block) for stage in STAGES for block in "01"):
        at = f"{stage}.{block}"
        sources |= {(stage, f"{block}.{i}"): (f"{at}.conv{i}", f"{at}.bn{i}") for i in "12"}
        if f"{at}.downsample.0.weight" in weights:
            sources[stage, f"{block}.skip"] = f"{at}.downsample.0", f"{at}.downsample.1"

    head = {"kernel": np.zeros((STAGES["layer3"], CLASSES)), "bias": np.zeros(CLASSES)}
    params: dict[tuple[str, ...], Any] = {("head",): head}
    stats = {}
    for path, (conv, norm) in sources.items():
        params[*path, "conv"] = {"kernel": weights[f"{conv}.weight"].transpose(2, 3, 1, 0)}
        params[*path, "norm"] = {
            "scale": weights[f"{norm}.weight"],
            "bias": weights[f"{norm}.bias"],
        }
        stats[*path, "norm"] = {k: weights[f"{norm}.running_{k}"] for k in ("mean", "var")}
    return jax.tree.map(jnp.float32, tuple(map(traverse_util.unflatten_dict, (params, stats))))
