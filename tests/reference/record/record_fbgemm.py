"""Record FBGEMM: pooled look-ups whose backward pass is a step of row-wise Adagrad."""
import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen

from common import S, learning_rates, rng_for, save, stack

T = torch.tensor
BAGS, IDS = 4, 2 * S.ids_per_step


def bags(name, pooling, weighted):
    """Bags of different lengths, one of them empty, with repeats. The last row is never touched."""
    rng, (rows, width) = rng_for(name), S.table
    a = dict(param0=rng.normal(size=S.table).astype("float32"), ids=rng.integers(0, rows - 1, (S.steps, IDS)),
             bags=np.sort(rng.choice([0, 1, 3], (S.steps, IDS))), lr=learning_rates(rng),
             dy=(rng.normal(size=(S.steps, BAGS, width)) * np.logspace(-2, 0, width)).astype("float32"))
    if weighted:
        a["weights"] = rng.normal(size=a["ids"].shape).astype("float32")
    hyper = dict(eps=S.adam_eps, pooling_mode=pooling)
    table = SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        eps=S.adam_eps, pooling_mode=PoolingMode[pooling], stochastic_rounding=False)
    table.split_embedding_weights()[0].copy_(T(a["param0"]))
    steps = []
    for t, lr in enumerate(a["lr"]):
        table.set_learning_rate(float(lr))
        weights = T(a["weights"][t], requires_grad=True) if weighted else None
        pooled = table(T(a["ids"][t]), T(np.searchsorted(a["bags"][t], np.arange(BAGS + 1))), weights)
        pooled.backward(T(a["dy"][t]))
        out = dict(pooled=pooled, param=table.split_embedding_weights()[0], sum_square=table.split_optimizer_states()[0][0])
        out |= dict(dweights=weights.grad) if weighted else {}
        steps.append({k: v.detach().numpy().copy() for k, v in out.items()})
    save(name, "bags", fbgemm_gpu, "SplitTableBatchedEmbeddingBagsCodegen, EXACT_ROWWISE_ADAGRAD", hyper, a, stack(steps))


bags("bags_fbgemm_sum", "SUM", False)
bags("bags_fbgemm_mean", "MEAN", False)
bags("bags_fbgemm_weighted", "SUM", True)
