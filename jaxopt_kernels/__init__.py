"""Momentum, RMSProp, LAMB, smooth L1 and batch norm for JAX and optax."""

from jaxopt_kernels._src.engine.masters import master_params
from jaxopt_kernels._src.engine.skipping import all_finite
from jaxopt_kernels._src.engine.transformation import step
from jaxopt_kernels._src.losses import smooth_l1_grad, smooth_l1_loss
from jaxopt_kernels._src.norm.batch_norm import (
    BatchNormStats,
    batch_norm,
    batch_norm_init,
    batch_statistics,
)
from jaxopt_kernels._src.optimizers.lamb import LambState, lamb
from jaxopt_kernels._src.optimizers.momentum import MomentumState, momentum
from jaxopt_kernels._src.optimizers.rmsprop import RMSPropState, rmsprop
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.sparse_grad.grad import sparse_value_and_grad
from jaxopt_kernels._src.transforms.clipping import clip_by_global_norm, global_norm
from jaxopt_kernels._src.transforms.lazy_rows import lazy_rows

__all__ = [
    "BatchNormStats",
    "LambState",
    "MomentumState",
    "RMSPropState",
    "RowSparse",
    "all_finite",
    "batch_norm",
    "batch_norm_init",
    "batch_statistics",
    "clip_by_global_norm",
    "global_norm",
    "lamb",
    "lazy_rows",
    "master_params",
    "momentum",
    "rmsprop",
    "smooth_l1_grad",
    "smooth_l1_loss",
    "sparse_value_and_grad",
    "step",
]
