"""Continues a PyTorch training run in JAX. PyTorch is never imported, and need not be installed."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxopt_kernels._src.norm.batch_norm import BatchNormStats
from jaxopt_kernels._src.torch_import import matches, resume
from jaxopt_kernels._src.torch_import.flattened import is_flattened
from jaxopt_kernels._src.torch_import.frozen import frozen_names
from jaxopt_kernels._src.torch_import.groups import Group, read_groups
from jaxopt_kernels._src.torch_import.layout import (
    Convert,
    Layout,
    check_trained,
    check_untied,
    check_whole,
    leaf_labels,
)
from jaxopt_kernels._src.torch_import.tensors import (
    named_tensors,
    own_parameters,
    read_weight,
    to_numpy,
    widened,
)
from jaxopt_kernels._src.torch_import.views import tied

__all__ = ["import_batch_norm", "import_optimizer"]

_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_OWN_OPTIONS = (
    *("skip_nonfinite", "master_weights", "master_dtype", "state_dtype", "stochastic_rounding"),
    *("seed", "axis_name", "backend"),
)


def import_optimizer(
    optimizer: Any,
    model: Any,
    convert: Convert = dict,
    *,
    names: Sequence[str] | Sequence[Sequence[str]] | None = None,
    frozen: Collection[str] | None = None,
    learning_rate: optax.ScalarOrSchedule | Sequence[optax.ScalarOrSchedule] | None = None,
    step: int | None = None,
    param_dtype: DTypeLike | None = None,
    **options: Any,
) -> tuple[Any, optax.GradientTransformationExtraArgs, Any]:
    """The params, transformation and state that go on where a PyTorch optimizer stopped.

    Args:
        optimizer: One of torch.optim's `SGD`, `RMSprop`, `Adam`, `AdamW` and `Adagrad`, or timm's
            `Lamb` or `RMSpropTF`; or its `state_dict()`, also as torch.distributed.checkpoint
            writes it, flattened or not.
        model: The module that it steps, or its `state_dict()`. In either dictionary, NumPy arrays
            may stand for tensors. Weights that the optimizer was not given are frozen.
        convert: Makes your params from a dictionary of NumPy arrays, which has `model`'s entries
            less batch norm's buffers and any integer buffers that it does not ask for by name. It
            is applied to the optimizer's buffers too, so it may only rename, transpose, reshape,
            split, join and leave out.
        names: For each parameter group, its weights' names in the optimizer's order; for one group,
            just the list. Needed for a `state_dict()` without `param_names`.
        frozen: The names of weights that PyTorch held but did not train. Needed, if only as `[]`,
            when some weights have no optimizer state or, in a `state_dict()`, have taken fewer
            steps than others.
        learning_rate: A number or a schedule, or a list with one for each group, in place of the
            saved rates. Needed if a scheduler was in use. A schedule counts from PyTorch's first
            step, and gives a warning unless it resumes at the saved rate.
        step: The number of steps that PyTorch took. A schedule needs it for SGD, which keeps none.
        param_dtype: Casts the optimizer's weights, and a module's other parameters. Masters keep
            the checkpoint's digits. Buffers, and a dictionary's other entries, keep their dtype.
        **options: `skip_nonfinite`, `master_weights`, `master_dtype`, `state_dtype`,
            `stochastic_rounding`, `seed`, `axis_name` or `backend`, as in `jk.adamw`. All groups
            skip a step together.

    Returns:
        `params, tx, state`. With one group and nothing frozen, `state` is that of this library's
            optimizer; otherwise it is a `jk.partition`'s, with labels "group0", "group1", ...

    >>> import numpy as np, jaxopt_kernels as jk
    >>> from jaxopt_kernels.interop.torch import import_optimizer
    >>> group = dict(lr=0.5, momentum=0.5, dampening=0, weight_decay=0, nesterov=False, params=[0])
    >>> saved = {"param_groups": [group], "state": {0: {"momentum_buffer": np.array([[2.0, 4.0]])}}}
    >>> model, convert = {"weight": np.zeros((1, 2))}, lambda w: {"kernel": w["weight"].T}
    >>> params, tx, state = import_optimizer(saved, model, convert, names=["weight"])
    >>> params, state = jk.step(tx, {"kernel": np.ones((2, 1))}, state, params)
    >>> params["kernel"].tolist()
    [[-1.0], [-1.5]]
    """
    if refused := sorted(options.keys() - set(_OWN_OPTIONS)):
        raise TypeError(
            f"import_optimizer does not take {refused}. It passes on {', '.join(_OWN_OPTIONS)}; "
            "to change one of PyTorch's options, edit the optimizer's param_groups."
        )
    tensors = named_tensors(model)
    parameters = own_parameters(model, tensors)
    tensors |= parameters  # An optimizer's can be told from these even if they share memory.
    groups = read_groups(optimizer, tensors, names)
    offered = {k: x for k, x in tensors.items() if k.rpartition(".")[2] not in _BATCH_NORM_BUFFERS}
    held = frozen_names(frozen, optimizer, groups, parameters, offered)
    if is_flattened(optimizer):
        _check_needs_no_order(groups, learning_rate)
    rates, step = _rates_and_step(groups, learning_rate, step)

    label_of, members = _labels(groups, rates, step, held)

    layout = Layout(convert, offered)
    # What `convert` leaves out is not read: it may be huge, or of a type that NumPy lacks.
    weights = {k: read_weight(k, x) for k, x in offered.items() if layout.needs(k) or k in label_of}
    check_trained(layout, weights, label_of.keys())
    check_untied(layout, weights, parameters, label_of.keys(), held)
    with_ratio = {name for group in groups if group.has_trust_ratio for name in group.names}
    check_whole(layout, weights, with_ratio - held)
    labels, limit = leaf_labels(layout, label_of), _clipping_limit(groups)
    own = {"max_grad_norm": limit} if resume.is_one_optimizer(labels) else {}
    parts = {
        label: matches.part(group, rate, step, count, **options, **own)
        for label, (group, rate, count) in members.items()
        if label in labels
    }
    exact = layout.convert(weights)
    cast = parameters.keys() | {name for group in groups for name in group.names}
    params = _as_params(exact, layout, cast, param_dtype)
    fields = {field: layout.convert(x) for field, x in matches.slots(groups, weights).items()}
    params, tx, state = resume.resume(
        parts,
        layout.structure.unflatten(labels),
        params,
        fields | {"master": exact},
        limit,
    )
    return params, tied(tx, params, layout, tensors, groups, held), state


def import_batch_norm(model: Any) -> dict[str, BatchNormStats]:
    """The running statistics of each batch norm layer, by its name, in float32 or wider.

    To go on as PyTorch would, call `jk.batch_norm` with `unbiased_running_var=True`, and with the
    layer's `momentum` as `update_rate`.

    Args:
        model: A PyTorch module, or its `state_dict()` as tensors or NumPy arrays.

    Returns:
        A dictionary of `BatchNormStats`.

    >>> from jaxopt_kernels.interop.torch import import_batch_norm
    >>> stats = import_batch_norm({"bn.running_mean": [0.5], "bn.running_var": [2.0]})
    >>> stats["bn"].var.tolist()
    [2.0]
    """
    tensors, stats = named_tensors(model), {}
    for layer, dot, buffer in (name.rpartition(".") for name in tensors):
        keys = [layer + dot + key for key in _BATCH_NORM_BUFFERS[:2]]
        if buffer in _BATCH_NORM_BUFFERS and layer not in stats:
            if missing := [key for key in keys if key not in tensors]:
                raise ValueError(f"model lacks {missing}. Pass its whole state_dict().")
            stats[layer] = BatchNormStats(*(jnp.asarray(widened(tensors[key])) for key in keys))
    if not stats:
        raise ValueError(
            "model has no 'running_mean'. Pass its state_dict(), since named_parameters() leaves "
            "buffers out. A layer with track_running_stats=False has none: use training=True."
        )
    return stats


def _labels(
    groups: list[Group], rates: list[Any], step: int, held: set[str]
) -> tuple[dict[str, str], dict[str, tuple[Group, Any, int]]]:
    """Each trained weight's label, and each label's group, rate and count."""
    label_of, members = {}, {}
    for i, (group, rate) in enumerate(zip(groups, rates, strict=True)):
        counts = matches.counts(group, step)
        latest = max(counts.values(), default=0)
        for name, count in ((name, n) for name, n in counts.items() if name not in held):
            suffix = "" if count == latest else f"_step{count}" if count else "_unstepped"
            label_of[name] = f"group{i}{suffix}"
            members[label_of[name]] = group, rate, count
    return label_of, members


def _clipping_limit(groups: list[Group]) -> float | None:
    limit, *others = {group.options.get("max_grad_norm") for group in groups}
    if others:
        raise ValueError(
            "The groups differ in max_grad_norm, but Lamb clips them all by its constructor's. "
            "Pass the optimizer itself, or set that value in every group."
        )
    return limit


def _check_needs_no_order(groups: list[Group], learning_rate: Any) -> None:
    saved = [group.options["lr"] for group in groups]
    if isinstance(learning_rate, list | tuple) and len(saved) > 1 and list(learning_rate) != saved:
        raise ValueError(
            "A flattened optimizer state does not keep the order of its groups, so learning_rate "
            "cannot list them. Pass one for all; or load the state with set_optimizer_state_dict, "
            "and pass the optimizer itself."
        )


def _rates_and_step(groups: list[Group], learning_rate: Any, step: Any) -> tuple[list[Any], int]:
    saved = [group.options["lr"] for group in groups]
    if learning_rate is None and any(group.initial_lr is not None for group in groups):
        raise ValueError(
            "param_groups has 'initial_lr', so a scheduler set the rate, and the optimizer does "
            "not hold its schedule. Pass the same schedule as learning_rate, or "
            f"learning_rate={saved} to stay at the saved rates."
        )
    rates = saved if learning_rate is None else learning_rate
    if not isinstance(rates, list | tuple):
        rates = [rates] * len(groups)
    if len(rates) != len(groups):
        raise ValueError(
            f"learning_rate has {len(rates)} entries for {len(groups)} parameter groups."
        )
    if step is None:
        uncounted = any(g.kind == "SGD" and (g.buffers or not g.buffer_names) for g in groups)
        if uncounted and any(map(callable, rates)):
            raise ValueError(
                "PyTorch's SGD does not count its steps, so the schedule would start over. Pass "
                "step=, the number of optimizer steps taken so far."
            )
        step = max((n for group in groups for n in group.steps.values()), default=0)
    count = to_numpy(step)
    if count.shape or count.dtype.kind not in "iuf" or not 0 <= count < 2**31 or count % 1:
        raise ValueError(f"step must be the number of steps taken so far, got {step!r}.")
    for i, (group, rate) in enumerate(zip(groups, rates, strict=True)):
        if callable(rate):
            _check_schedule(i, group, float(rate(jnp.int32(int(count)))), int(count))
    return list(rates), int(count)


def _check_schedule(index: int, group: Group, rate: float, step: int) -> None:
    saved = group.options["lr"]
    # A float32 schedule that has decayed to nearly 0 is only as exact as its peak.
    if not math.isclose(rate, saved, rel_tol=1e-4, abs_tol=1e-6 * (group.initial_lr or 0)):
        warnings.warn(
            f"learning_rate gives {rate:.6g} at step {step}, but param_groups[{index}] was saved "
            f"at {saved:.6g}. To go on as PyTorch would, count steps rather than epochs, and pass "
            "a list of schedules if the groups' rates differ.",
            stacklevel=4,
        )


def _as_params(exact: Any, layout: Layout, cast: set[str], dtype: DTypeLike | None) -> Any:
    def as_param(leaf: Any, sources: list[str]) -> jax.Array:
        is_cast = cast.issuperset(sources) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.array(leaf, dtype if is_cast else None)

    leaves = layout.structure.flatten_up_to(exact)
    return layout.structure.unflatten(map(as_param, leaves, layout.sources))
