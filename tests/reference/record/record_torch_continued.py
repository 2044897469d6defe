"""Record PyTorch and timm: an optimizer's checkpoint, and where 20 more steps on given gradients end."""
import importlib
import importlib.metadata
import importlib.util
import sys
import types

import numpy as np
import torch

from common import MEANINGS, S, rng_for, save

# timm's optimizers, without the __init__ files that import its models and torchvision.
(folder,) = importlib.util.find_spec("timm").submodule_search_locations
for name, path in [("timm", folder), ("timm.optim", f"{folder}/optim")]:
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
timm = sys.modules["timm"]
timm.__version__ = importlib.metadata.version("timm")
Lamb = importlib.import_module("timm.optim.lamb").Lamb
RMSpropTF = importlib.import_module("timm.optim.rmsprop_tf").RMSpropTF

BEFORE, AFTER = 6, 20
SHAPES = dict(a=(4, 3), b=(3,), c=(2, 3), d=(2,), e=(3, 2))
FIRST_STEP = dict(b=4, d=BEFORE, e=BEFORE + AFTER)  # late, only after the checkpoint, and never
MEANING = dict(x="the gradients of all weights, joined, for each step after the checkpoint",
               model="weight at the checkpoint", state="entry of the optimizer's state at the checkpoint, by position",
               final="weight after the last step")


def arrays(prefix, tensors):
    return {f"{prefix}/{k}": v.detach().numpy().copy() for k, v in tensors.items()}


def continued(name, cls, groups, *, dtype, **defaults):
    """With several groups, the rate falls as 1/(1 + t/10), and weights start to train as in FIRST_STEP."""
    rng, is_plain = rng_for(name), len(groups) == 1
    weights = {k: torch.tensor(rng.normal(size=s).astype(dtype), requires_grad=True) for k, s in SHAPES.items()}
    opt = cls([g | dict(params=[(n, weights[n]) for n in g["params"]]) for g in groups], **defaults)
    scheduler = None if is_plain else torch.optim.lr_scheduler.LambdaLR(opt, lambda t: 1 / (1 + t / 10))
    sizes = [w.numel() for w in weights.values()]
    # Norms lie on both sides of 1, and small elements show the place of epsilon.
    scale = 10 ** rng.uniform(-4, 0, sum(sizes)) * 10 ** rng.uniform(-1, 0.5, (BEFORE + AFTER, 1))
    x = (scale * (rng.normal(size=scale.shape) + 0.5 * rng.normal(size=sum(sizes)))).astype(dtype)

    def step(t):
        for (n, w), grad in zip(weights.items(), torch.tensor(x[t]).split(sizes)):
            w.grad = grad.reshape(w.shape) if is_plain or t >= FIRST_STEP.get(n, 0) else None
        opt.step()
        if scheduler:
            scheduler.step()

    for t in range(BEFORE):
        step(t)
    saved = opt.state_dict()
    inputs = dict(x=x[BEFORE:]) | arrays("model", weights)
    for position, buffers in saved["state"].items():
        inputs |= arrays(f"state/{position}", buffers)
    listed = [{k: v.item() if torch.is_tensor(v) else v for k, v in g.items()} for g in saved["param_groups"]]
    for t in range(BEFORE, BEFORE + AFTER):
        step(t)
    outputs = arrays("final", weights)
    MEANINGS["continued"] = {k: MEANING[k.split("/")[0]] for k in inputs | outputs}
    framework = torch if cls.__module__.startswith("torch") else timm
    save(f"continued_{name}" + "_f64" * (dtype == "float64"), "continued", framework,
         f"{framework.__name__}.optim.{cls.__name__}",
         dict(param_groups=listed, frozen=[] if is_plain else ["e"]), inputs, outputs)


def two(first, second):
    return [dict(params="cde", **first), dict(params="ab", **second)]


ONE, DECAY = [dict(params="abcde")], 10 * S.weight_decay
for dtype in ("float32", "float64"):
    options = dict(dtype=dtype, lr=S.lr)
    continued("adam_groups", torch.optim.Adam,
              two(dict(weight_decay=DECAY, maximize=True), dict(betas=(0.8, 0.9), eps=1e-3)), **options)
    continued("adamw_groups", torch.optim.AdamW, two(dict(weight_decay=0), dict(lr=2 * S.lr)), **options)
    continued("adagrad_groups", torch.optim.Adagrad, two(dict(weight_decay=DECAY), dict(lr_decay=0.1, eps=1e-3)),
              initial_accumulator_value=1e-3, **options)
    continued("lamb", Lamb, ONE, **options)
    continued("lamb_groups", Lamb,
              [dict(params="ce", trust_clip=True), dict(params="a", weight_decay=0),
               dict(params="bd", weight_decay=0, always_adapt=True)], **options)
    continued("rmsprop_tf_groups", RMSpropTF,
              two(dict(centered=True, weight_decay=DECAY), dict(lr_in_momentum=False, eps=1e-3)),
              momentum=S.momentum, **options)
