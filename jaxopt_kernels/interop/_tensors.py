"""Reads PyTorch tensors and model state without importing PyTorch."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.dtypes import compute_dtype


def to_numpy(value: Any) -> np.ndarray:
    """A copy: PyTorch steps its tensors in place, and JAX may share a NumPy array's memory."""
    if not hasattr(value, "detach"):
        return np.array(value)
    tensor = value.detach().cpu()
    if tensor.is_sparse:  # The momentum of an embedding with sparse gradients.
        tensor = tensor.to_dense()
    if str(tensor.dtype) == "torch.bfloat16":  # `numpy()` refuses it.
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def to_number(value: Any) -> float:
    return float(to_numpy(value).item())


def widened(value: Any) -> np.ndarray:
    """A copy in float32 or wider."""
    array = to_numpy(value)
    return array.astype(compute_dtype(array.dtype), copy=False)


def named_tensors(model: Any) -> dict[str, Any]:
    """The tensors of a module or of its `state_dict()`, by name."""
    entries = model.state_dict() if hasattr(model, "state_dict") else model
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"model must be a PyTorch module or its state_dict(), got {type(model).__name__}."
        )
    if "param_groups" in entries:
        raise TypeError("model is an optimizer's state. The order is (optimizer, model).")
    tensors = {k: v for k, v in entries.items() if not str(k).endswith("_extra_state")}
    for name, value in tensors.items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"model must map names to tensors, but model[{name!r}] is a dictionary. If this "
                f"is a whole checkpoint, pass the model's entry, one of {list(entries)[:8]}."
            )
    # The parameters themselves, which an optimizer's can be told from even if they share memory.
    own = dict(model.named_parameters()) if hasattr(model, "named_parameters") else {}
    return tensors | {
        name: x
        for name, x in own.items()
        if name in tensors and address(x) == address(tensors[name])
    }


def address(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
