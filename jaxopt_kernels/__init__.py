"""Momentum, RMSProp, Adagrad, AdamW, LAMB, smooth L1 and batch norm for JAX and optax."""

from jaxopt_kernels._src.backend.library import load_kernels
from jaxopt_kernels._src.losses.smooth_l1 import smooth_l1_grad, smooth_l1_loss
from jaxopt_kernels._src.norm.batch_norm import (
    BatchNormStats,
    batch_norm,
    batch_norm_init,
    batch_statistics,
)
from jaxopt_kernels._src.norm.folding import fold_batch_norm
from jaxopt_kernels._src.norm.reestimate import reestimate_batch_norm
from jaxopt_kernels._src.optimizers.adagrad import AdagradState, adagrad
from jaxopt_kernels._src.optimizers.adamw import AdamWState, adamw
from jaxopt_kernels._src.optimizers.lamb import LambState, lamb
from jaxopt_kernels._src.optimizers.momentum import MomentumState, momentum
from jaxopt_kernels._src.optimizers.rmsprop import RMSPropState, rmsprop
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.sparse_grad.bags import embedding_bag
from jaxopt_kernels._src.sparse_grad.grad import sparse_value_and_grad
from jaxopt_kernels._src.sparse_grad.touched import touched_rows
from jaxopt_kernels._src.step.norms import all_finite
from jaxopt_kernels._src.step.stepper import step
from jaxopt_kernels._src.storage.blocks import Quantized
from jaxopt_kernels._src.tables.catch_up import catch_up
from jaxopt_kernels._src.tables.lazy_rows import lazy_rows
from jaxopt_kernels._src.tables.state import CatchUpState
from jaxopt_kernels._src.trainer.trainer import Trainer, TrainerState, trainer
from jaxopt_kernels._src.trainer.whole_step import StepReport
from jaxopt_kernels._src.transforms.clipping import clip_by_global_norm, global_norm
from jaxopt_kernels._src.transforms.convert_storage import convert_storage
from jaxopt_kernels._src.transforms.master_params import master_params
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecisionState, mixed_precision
from jaxopt_kernels._src.transforms.partition import partition
from jaxopt_kernels._src.transforms.skip_together import SkipTogetherState, skip_together

__all__ = [
    "AdagradState",
    "AdamWState",
    "BatchNormStats",
    "CatchUpState",
    "LambState",
    "MixedPrecisionState",
    "MomentumState",
    "Quantized",
    "RMSPropState",
    "RowSparse",
    "SkipTogetherState",
    "StepReport",
    "Trainer",
    "TrainerState",
    "adagrad",
    "adamw",
    "all_finite",
    "batch_norm",
    "batch_norm_init",
    "batch_statistics",
    "catch_up",
    "clip_by_global_norm",
    "convert_storage",
    "embedding_bag",
    "fold_batch_norm",
    "global_norm",
    "lamb",
    "lazy_rows",
    "load_kernels",
    "master_params",
    "mixed_precision",
    "momentum",
    "partition",
    "reestimate_batch_norm",
    "rmsprop",
    "skip_together",
    "smooth_l1_grad",
    "smooth_l1_loss",
    "sparse_value_and_grad",
    "step",
    "touched_rows",
    "trainer",
]
