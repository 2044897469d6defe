"""Reads PyTorch tensors and model state without importing PyTorch."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.torch_import.names import unwrapped


def to_numpy(value: Any) -> np.ndarray:
    """A copy: PyTorch steps its tensors in place, and JAX may share a NumPy array's memory."""
    if not hasattr(value, "detach"):
        return np.array(value)
    tensor = _whole(value).detach().cpu()
    if not _is_dense(tensor):  # Such as the momentum of an embedding with sparse gradients.
        tensor = tensor.to_dense()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype.startswith(("bfloat", "float8")):  # `numpy()` refuses them.
        return tensor.float().numpy().astype(getattr(jnp, dtype))
    return tensor.numpy().copy()


def read_weight(name: str, tensor: Any) -> np.ndarray:
    try:
        return to_numpy(tensor)
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"model[{name!r}] cannot be read as an array: {error} Leave it out in convert, or "
            "replace it with an ordinary tensor, as dequantize() gives."
        ) from error


def to_number(value: Any) -> float:
    return float(to_numpy(value).item())


def widened(value: Any) -> np.ndarray:
    """A copy in float32 or wider."""
    array = to_numpy(value)
    return array.astype(compute_dtype(array.dtype), copy=False)


def is_inexact(tensor: Any) -> bool:
    if hasattr(tensor, "detach"):
        return tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return jnp.issubdtype(np.asarray(tensor).dtype, jnp.inexact)


def named_tensors(model: Any) -> dict[str, Any]:
    """The tensors of a module or of its `state_dict()`, by name."""
    entries = model.state_dict() if hasattr(model, "state_dict") else model
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"model must be a PyTorch module or its state_dict(), got {type(model).__name__}."
        )
    if any(str(key).partition(".")[0] == "param_groups" for key in entries):
        raise TypeError("model is an optimizer's state. The order is (optimizer, model).")
    not_tensors = ("_extra_state", "._packed_params")
    tensors = {k: v for k, v in entries.items() if not str(k).endswith(not_tensors)}
    for name, value in tensors.items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"model must map names to tensors, but model[{name!r}] is a dictionary. If this "
                f"is a whole checkpoint, pass the model's entry, one of {list(entries)[:8]}."
            )
    return tensors


def own_parameters(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters behind a module's `tensors`, which show what is tied, frozen or a buffer."""
    if not hasattr(model, "named_parameters"):
        return {}
    own = {unwrapped(name): x for name, x in model.named_parameters(remove_duplicate=False)}
    return {
        name: own[unwrapped(name)]
        for name, tensor in tensors.items()
        if unwrapped(name) in own and address(own[unwrapped(name)]) == address(tensor)
    }


def has_memory(tensor: Any) -> bool:
    """Whether this is a PyTorch tensor whose elements lie in one storage of its own."""
    return hasattr(tensor, "data_ptr") and _is_dense(tensor) and tensor.data_ptr() != 0


def local(tensor: Any) -> Any:
    """This process's part of a DTensor, or all of another tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def address(tensor: Any) -> tuple[Any, ...]:
    part = local(tensor)
    place = (part.data_ptr(), part.stride()) if has_memory(part) else None
    return tensor.device, tuple(tensor.shape), place


def _is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided"


def _whole(tensor: Any) -> Any:
    """Nothing is gathered here: that would hang unless every process were importing too."""
    part = local(tensor)
    if part.shape != tensor.shape or any(x.is_partial() for x in getattr(tensor, "placements", ())):
        raise ValueError(
            "This process holds only a part of a DTensor. Pass whole tensors: the dictionaries "
            "that torch.distributed.checkpoint.state_dict.get_state_dict(model, optimizer, "
            "options=StateDictOptions(full_state_dict=True)) returns when every process calls it, "
            "or a saved checkpoint that dcp_to_torch_save has joined."
        )
    return part
