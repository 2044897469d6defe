"""What masters and `row_steps` hold for a leaf that has none: None, with one exception.

Under a mesh, `nnx.eval_shape` asks each variable for its sharding, and fails on one that holds
None. Checkpoints depend on that None, so a stand-in exists only while that function runs.
"""

import traceback

import jax


@jax.tree_util.register_pytree_node_class
class NoMaster:
    """It has no leaves, and the first tree operation after `nnx.eval_shape` turns it into None."""

    sharding = jax.P()

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @staticmethod
    def tree_unflatten(*_: object) -> "NoMaster | None":
        return no_master()


def no_master() -> NoMaster | None:
    if jax.sharding.get_abstract_mesh().empty:
        return None
    callers = (frame for frame, _ in traceback.walk_stack(None))
    modules = (x.f_globals["__name__"] for x in callers if x.f_code.co_name == "eval_shape")
    return NoMaster() if any(name.startswith("flax.nnx") for name in modules) else None
