"""Record PyTorch: a small conv net's checkpoint half way through training, and how it went on."""
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from common import MEANINGS, S, rng_for, save

HALF = S.steps // 2
MEANING = dict(x="images of each step after the checkpoint (step, batch, channel, height, width)",
               target="regression targets of each step after the checkpoint",
               model="entry of the model's state_dict at the checkpoint",
               state="entry of the optimizer's state at the checkpoint, by position",
               loss="mean squared error of each step after the checkpoint",
               final="entry of the model's state_dict after the last step",
               y_eval="output on x[0] in evaluation mode, after the last step")


def arrays(prefix, tensors):
    return {f"{prefix}/{k}": v.detach().numpy().copy() for k, v in tensors.items()}


def checkpoint(name, cls, groups, *, named=False, cosine=False, frozen=(), late=(), **defaults):
    """`frozen` weights never get a gradient, and `late` ones only after the checkpoint."""
    rng = rng_for(name)
    torch.manual_seed(S.seed)
    model = nn.Sequential(OrderedDict(conv=nn.Conv2d(2, 3, 2, bias=False), bn=nn.BatchNorm2d(3), act=nn.Tanh(),
                                      pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(3, 3)))
    weights = dict(model.named_parameters())
    opt = cls([g | dict(params=[(n, weights[n]) if named else weights[n] for n in g["params"]]) for g in groups],
              **defaults)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, S.steps) if cosine else None
    x = (rng.normal(size=(S.steps, 4, 2, 3, 3)) + 1).astype("float32")
    target = rng.normal(size=(S.steps, 4, 3)).astype("float32")

    def step(t):
        for n, p in weights.items():
            p.requires_grad_(n not in frozen and (n not in late or t >= HALF))
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(torch.tensor(x[t])), torch.tensor(target[t]))
        loss.backward()
        opt.step()
        if scheduler:
            scheduler.step()
        return loss.item()

    for t in range(HALF):
        step(t)
    saved = opt.state_dict()
    inputs = dict(x=x[HALF:], target=target[HALF:]) | arrays("model", model.state_dict())
    for position, buffers in saved["state"].items():
        inputs |= arrays(f"state/{position}", buffers)
    outputs = dict(loss=np.array([step(t) for t in range(HALF, S.steps)], "float32"))
    outputs |= arrays("final", model.state_dict())
    outputs["y_eval"] = model.eval()(torch.tensor(x[HALF])).detach().numpy()
    MEANINGS["checkpoint"] = {k: MEANING[k.split("/")[0]] for k in inputs | outputs}
    hyper = dict(param_groups=saved["param_groups"], names=[g["params"] for g in groups], step=HALF,
                 cosine_steps=S.steps if cosine else None, frozen=list(frozen))
    save(name, "checkpoint", torch, f"torch.optim.{cls.__name__}", hyper, inputs, outputs)


CONV, NORM, HEAD = ["conv.weight"], ["bn.weight", "bn.bias"], ["fc.weight", "fc.bias"]
checkpoint("checkpoint_torch_sgd_groups", torch.optim.SGD,
           [dict(params=HEAD, nesterov=True, weight_decay=S.weight_decay, lr=2 * S.lr),
            dict(params=CONV, dampening=S.dampening, maximize=True),
            dict(params=NORM, momentum=0, dampening=S.dampening)],
           named=True, cosine=True, lr=S.lr, momentum=S.momentum)
checkpoint("checkpoint_torch_sgd_late", torch.optim.SGD, [dict(params=CONV + NORM + HEAD)], cosine=True,
           late=["fc.weight"], frozen=["bn.weight"],
           lr=S.lr, momentum=S.momentum, dampening=S.dampening, weight_decay=S.weight_decay)
checkpoint("checkpoint_torch_rmsprop_groups", torch.optim.RMSprop,
           [dict(params=HEAD, centered=True, momentum=S.momentum, weight_decay=S.weight_decay),
            dict(params=CONV, eps=1e-2, maximize=True)],
           cosine=True, lr=S.lr / 5, alpha=S.rho)
checkpoint("checkpoint_torch_rmsprop_centered", torch.optim.RMSprop, [dict(params=CONV + NORM + HEAD)],
           lr=S.lr / 5, centered=True)
