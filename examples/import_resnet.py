"""Moves a ResNet-18 from PyTorch to plain JAX in the middle of training, and compares the two.

Needs torch, huggingface_hub, safetensors, scikit-learn and pillow. It downloads the weights of
timm/resnet18.a1_in1k (Ross Wightman, Apache-2.0; 47 MB). The images are crops of scikit-learn's two
sample photos, which it credits to danielbuechele on Flickr (CC BY 2.0).

Training is compared in float64 by default: it can amplify float32's rounding to several percent
within five steps, even between two PyTorch runs.
"""

import argparse
import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import nn

import jaxopt_kernels as jk
from jaxopt_kernels.interop.torch import import_batch_norm, import_optimizer

BATCH_SIZE, SIDE, STEPS = 8, 64, 5
WIDTHS = (64, 128, 256, 512)
CLASSES = (698, 985)  # ImageNet's palace and daisy, for the two photos.
RECIPES = {
    "SGD": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9, nesterov=True),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=1e-5, momentum=0.9, centered=True),
}
Batch = tuple[np.ndarray, np.ndarray]
Stats = dict[str, jk.BatchNormStats]


def photo_batches(count: int, size: int, side: int, dtype: str) -> list[Batch]:
    """Random crops, channels last and normalized as for ImageNet, with their labels."""
    rng, photos = np.random.default_rng(0), np.stack(load_sample_images().images)
    photos = (photos / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    which = np.arange(size) % 2

    def crop(photo: np.ndarray) -> np.ndarray:
        top, left = rng.integers(np.subtract(photo.shape[:2], side))
        return photo[top : top + side, left : left + side].astype(dtype)

    labels = np.take(CLASSES, which)
    return [(np.stack([crop(photos[i]) for i in which]), labels) for _ in range(count)]


# The PyTorch side: the model under the checkpoint's names, and an ordinary training step.


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def torch_model() -> Any:
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for i, width in enumerate(WIDTHS, 1):
        layers[f"layer{i}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def torch_optimizer(recipe: str, model: Any) -> Any:
    """Three groups: convolutions decay, batch norm does not, and the head is twice as fast."""
    body = [p for name, p in model.named_parameters() if not name.startswith("fc.")]
    rate = RECIPES[recipe].keywords["lr"]
    return RECIPES[recipe](
        [
            {"params": [p for p in body if p.ndim > 1], "weight_decay": 1e-2},
            {"params": [p for p in body if p.ndim == 1]},
            {"params": model.fc.parameters(), "lr": 2 * rate},
        ]
    )


def torch_logits(model: Any, images: np.ndarray) -> Any:
    return model(torch.tensor(images).permute(0, 3, 1, 2).contiguous())


def torch_step(model: Any, optimizer: Any, batch: Batch) -> float:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(torch_logits(model, batch[0]), torch.tensor(batch[1]))
    loss.backward()
    optimizer.step()
    return loss.item()


# The JAX side, channels last.


def convert(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convolutions go from OIHW to HWIO, and the head from (out, in) to (in, out)."""
    return {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T for name, w in weights.items()}


@functools.partial(jax.jit, static_argnames="training")
def resnet(params: Any, stats: Stats, x: Any, *, training: bool) -> tuple[jax.Array, Stats]:
    stats = dict(stats)

    def conv_norm(x: Any, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel, layout = params[f"{conv}.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(kernel) // 2,) * 2] * 2
        x = lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=layout, precision="highest"
        )
        scale, bias = params[f"{norm}.weight"], params[f"{norm}.bias"]
        x, stats[norm] = jk.batch_norm(
            x, scale, bias, stats[norm], training=training, unbiased_running_var=True
        )
        return x

    x = jax.nn.relu(conv_norm(x, "conv1", "bn1", 2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"layer{i}.{j}" for i in (1, 2, 3, 4) for j in (0, 1)):
        stride = 2 if f"{block}.downsample.1" in stats else 1
        y = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + conv_norm(y, f"{block}.conv2", f"{block}.bn2"))
    logits = jnp.dot(x.mean((1, 2)), params["fc.weight"], precision="highest")
    return logits + params["fc.bias"][None], stats


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def loss_and_grads(params: Any, stats: Stats, batch: Batch) -> Any:
    logits, stats = resnet(params, stats, batch[0], training=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), stats


# The comparisons.


def torch_params(model: Any) -> dict[str, np.ndarray]:
    return convert({name: p.detach().numpy() for name, p in model.named_parameters()})


def logit_error() -> float:
    """The largest difference in the pretrained model's float32 logits, at its own size of 224."""
    model, ((images, _),) = torch_model().eval(), photo_batches(1, 4, 224, "float32")
    logits, _ = resnet(torch_params(model), import_batch_norm(model), images, training=False)
    return float(np.abs(logits - torch_logits(model, images).detach().numpy()).max())


class Run(NamedTuple):
    """Training after the checkpoint. Errors are measured against PyTorch's run."""

    losses: list[float]
    stats_error: float  # The worst layer's, relative to its largest statistic.
    movement_error: float  # The distance between the weights, relative to how far they moved.


def continue_training(recipe: str, dtype: str) -> tuple[list[float], Run, Run]:
    """PyTorch's losses after the checkpoint; JAX's run; and one that drops the optimizer state."""
    model = torch_model().to(getattr(torch, dtype))
    optimizer = torch_optimizer(recipe, model)
    batches = photo_batches(2 * STEPS, BATCH_SIZE, SIDE, dtype)
    for batch in batches[:STEPS]:
        torch_step(model, optimizer, batch)

    start, tx, imported_state = import_optimizer(optimizer, model, convert)
    start_stats = import_batch_norm(model)

    torch_losses = [torch_step(model, optimizer, batch) for batch in batches[STEPS:]]
    end, end_stats = torch_params(model), jax.tree.leaves(import_batch_norm(model))
    step = jax.jit(functools.partial(jk.step, tx))

    def distance(params: Any) -> float:
        return float(np.sqrt(sum(np.square(end[k] - np.asarray(params[k])).sum() for k in end)))

    def run(state: Any) -> Run:
        params, stats, losses = start, start_stats, []
        for batch in batches[STEPS:]:
            (loss, stats), grads = loss_and_grads(params, stats, batch)
            params, state = step(grads, state, params)
            losses.append(float(loss))
        pairs = zip(jax.tree.leaves(stats), end_stats, strict=True)
        stats_error = np.max([np.abs(np.subtract(a, b)).max() / np.abs(b).max() for a, b in pairs])
        return Run(losses, float(stats_error), distance(params) / distance(start))

    return torch_losses, run(imported_state), run(tx.init(start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    dtype = parser.parse_args().dtype
    print(f"Evaluation logits differ by at most {logit_error():.1e}.")
    for recipe in RECIPES:
        with jax.enable_x64(dtype == "float64"):
            torch_losses, imported, fresh = continue_training(recipe, dtype)
        print(f"\n{recipe} in {dtype}\nstep{'PyTorch':>16}{'imported':>16}{'fresh state':>16}")
        rows = zip(torch_losses, imported.losses, fresh.losses, strict=True)
        for i, losses in enumerate(rows, STEPS + 1):
            print(f"{i:4}" + "".join(f"{loss:16.10f}" for loss in losses))
        for name, run in {"Imported": imported, "Fresh state": fresh}.items():
            loss_error = np.abs(np.divide(run.losses, torch_losses) - 1).max()
            print(
                f"{name}: losses differ by {loss_error:.0e}, running statistics by "
                f"{run.stats_error:.0e}, and weights by {run.movement_error:.0e} of their movement."
            )


if __name__ == "__main__":
    main()
