"""Makes the arrays of a run, and moves an optimizer's state into another plan or longer tables."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.sharding import placed_like, sharded_like, with_result_like
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.step.trees import CONVERT_IT, ArrayType
from jaxopt_kernels._src.storage.formats import Split
from jaxopt_kernels._src.storage.masters import holds_masters, nested_holders
from jaxopt_kernels._src.storage.rounding import NEAREST
from jaxopt_kernels._src.tables.catch_up import catch_up
from jaxopt_kernels._src.tables.state import CatchUpState
from jaxopt_kernels._src.trainer.plan import Plan
from jaxopt_kernels._src.trainer.tables import may_be_behind
from jaxopt_kernels._src.transforms.convert_storage import convert_storage
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecisionState

_OTHER_STATE = (
    "opt_state must be the state of this tx for these params. Restore a checkpoint with "
    f"tx.init(params) as the target. {CONVERT_IT}"
)


def own_copy(x: Any) -> jax.Array:
    """Donating it spares the original. Nor is its type weak, which the first step would change."""
    x = jnp.asarray(x)
    return jnp.array(x, x.dtype) if jax.typeof(x).weak_type else jnp.copy(x)


def initial(tx: optax.GradientTransformation, params: Params) -> State:
    """Some states hold the params themselves, or one array twice, and could not be donated."""
    leaves, structure = jax.tree.flatten(tx.init(params))
    for i, x in enumerate(leaves):  # One by one, so that the state never exists twice.
        leaves[i] = own_copy(x)
    return jax.tree.unflatten(structure, leaves)


def difference(name: str, found: PyTree, needed: PyTree) -> str | None:
    """The first array that one tree lacks, or that has another type."""
    ours, theirs = (
        {
            path: ArrayType(x.shape, x.dtype)
            for path, x in by_path(jax.tree.map(_type, tree)).items()
        }
        for tree in (found, needed)
    )
    for path in theirs | ours:
        if ours.get(path) != theirs.get(path):
            given, wanted = ours.get(path, "missing"), theirs.get(path, "absent")
            return f"{name}{keystr(path)} is {given}, but should be {wanted}."
    return None


def _type(x: Any) -> Any:
    return x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)


def continued(
    tx: optax.GradientTransformation, plan: Plan, fresh: State, state: State, params: Params
) -> tuple[Params, State]:
    """The params and the state of a loop around `tx`, with the state in the form of `fresh`."""
    if _is_stored_otherwise(state, fresh):
        params, state = convert_storage(plan.tx, state, params)
    if difference("", state, fresh):
        params, state = without_tables(tx, jax.tree.map(jnp.asarray, state), params)
    return params, _fitted(fresh, state, may_grow=False)


def _is_stored_otherwise(state: State, fresh: State) -> bool:
    def dtypes(own: State) -> set[Any]:
        fields = {name: x for name, x in own._asdict().items() if name != "inner_state"}
        return {(path, jnp.result_type(x)) for path, x in by_path(fields).items()}

    old, new = nested_holders(state), nested_holders(fresh)
    return [*map(type, old)] == [*map(type, new)] and [*map(dtypes, old)] != [*map(dtypes, new)]


def without_tables(
    tx: optax.GradientTransformation, state: State, params: Params
) -> tuple[Params, State]:
    """Every row up to date, and the state as dense steps would have left it."""
    if behind := may_be_behind(state):
        params, state = catch_up(Plan(tx, params, behind).tx, state, params)
    return params, jax.tree.map(
        lambda x: x.inner_state if _catches_up(x) else x, state, is_leaf=_catches_up
    )


def replaced(old: Params, new: Params) -> Params:
    """The new params as they will be stored. Raises unless they can take the old ones' place."""
    ours, theirs = by_path(old), by_path(new)
    fix = "Start another run with trainer.init. with_params can only add rows at a leaf's end."
    for path in [x for x in ours | theirs if x not in ours or x not in theirs]:
        where = "new params" if path in ours else "run"
        raise ValueError(f"params{keystr(path)} is missing from the {where}. {fix}")

    def stored(path: Path, x: jax.Array) -> jax.Array:
        before = ours[path]
        if not _extends(x, before):
            raise ValueError(
                f"params{keystr(path)} has shape {x.shape}, but the run's has {before.shape}. {fix}"
            )
        return placed_like(own_copy(x.astype(before.dtype)), before)

    return jax.tree.map_with_path(stored, new)


def carried_over(fresh: State, state: State, *, old: Params, new: Params, given: Params) -> State:
    """A state for the `new` params, which are the cast of those `given`, from that of the `old`."""
    before, after, wide = map(by_path, (old, new, given))

    def edited(path: Path, copy: jax.Array) -> jax.Array:
        is_rest = copy.dtype.kind == "i"
        value = placed_like(wide[path].astype(compute_dtype() if is_rest else copy.dtype), copy)
        is_unchanged = sharded_like(_extended(before[path], after[path]), copy) == value
        if is_rest:  # At a tie the cast may have rounded down, and the rest cannot quite reach.
            split = Split.of(value, copy.dtype, NEAREST)
            is_alike = split.array == sharded_like(after[path], copy)
            value = jnp.where(is_alike, split.rest, jnp.iinfo(copy.dtype).max)
        return jnp.where(is_unchanged, copy, value)

    def with_edits(own: State) -> State:
        """The copies of the weights that a state holds would otherwise bring the old ones back."""
        if not _copies_weights(own):
            return own
        name = "master" if holds_masters(own) else "z"
        own = type(own)(*jax.tree.map(with_edits, tuple(own), is_leaf=_copies_weights))
        return own._replace(**{name: jax.tree.map_with_path(edited, getattr(own, name))})

    return jax.tree.map(with_edits, _fitted(fresh, state, may_grow=True), is_leaf=_copies_weights)


def _copies_weights(node: PyTree) -> bool:
    return holds_masters(node) or isinstance(node, optax.contrib.ScheduleFreeState)


def _catches_up(node: PyTree) -> bool:
    return isinstance(node, CatchUpState)


def _is_wrapper(node: PyTree) -> bool:
    return isinstance(node, CatchUpState | MixedPrecisionState)


def _fitted(fresh: State, state: State, *, may_grow: bool) -> State:
    """`fresh` with the values of `state`, which may lack the wrappers that the plan has added."""
    saved = by_path(state)
    kinds = {path: type(x) for path, x in _wrappers(state)}
    used = set()

    def visit(tree: State, at: Path) -> State:
        def node(path: Path, new: PyTree) -> PyTree:
            path = (*at, *path)
            if not _is_wrapper(new):
                used.add(path)
                return _filled(path, new, saved.get(path), may_grow)
            if kinds.get(path) is type(new):
                fields = new._asdict().items()
                key = jax.tree_util.GetAttrKey
                return type(new)(*(visit(x, (*path, key(name))) for name, x in fields))
            new = new._replace(inner_state=visit(new.inner_state, path))
            return _with_inner_masters(new, path) if isinstance(new, MixedPrecisionState) else new

        return jax.tree.map_with_path(node, tree, is_leaf=_is_wrapper)

    def _with_inner_masters(new: MixedPrecisionState, at: Path) -> MixedPrecisionState:
        """The wrapper takes them over from the optimizers that it now holds."""
        key = jax.tree_util.GetAttrKey("master")
        held = {x[x.index(key) + 1 :]: x for x in saved if x[: len(at)] == at and key in x}
        used.update(held.values())
        masters = jax.tree.map_with_path(
            lambda path, x: (
                _filled(held[path], x, saved[held[path]], may_grow) if path in held else x
            ),
            new.master,
        )
        return new._replace(master=masters)

    result = visit(fresh, ())
    for path in [x for x in saved if x not in used]:
        raise ValueError(f"opt_state{keystr(path)} has no place in the run. {_OTHER_STATE}")
    return result


def _wrappers(state: State, at: Path = ()) -> list[tuple[Path, State]]:
    found = []
    for path, node in jax.tree.leaves_with_path(state, _is_wrapper):
        if _is_wrapper(node):
            inside = (*at, *path, jax.tree_util.GetAttrKey("inner_state"))
            found += [((*at, *path), node), *_wrappers(node.inner_state, inside)]
    return found


def _filled(path: Path, fresh: jax.Array, saved: Any, may_grow: bool) -> jax.Array:
    if saved is None:
        raise ValueError(f"opt_state{keystr(path)} is missing. {_OTHER_STATE}")
    saved = jnp.asarray(saved)
    fits = _extends(fresh, saved) if may_grow else fresh.shape == saved.shape
    if not fits or saved.dtype not in (fresh.dtype, *_narrower(fresh.dtype)):
        found, needed = (ArrayType(x.shape, x.dtype) for x in (saved, fresh))
        fix = "It cannot be extended by rows, so start another run." if may_grow else _OTHER_STATE
        raise ValueError(f"opt_state{keystr(path)} is {found}, but should be {needed}. {fix}")
    return _extended(saved.astype(fresh.dtype), fresh)


def _narrower(dtype: Any) -> list[Any]:
    return [jnp.bfloat16, jnp.float16] if dtype == compute_dtype() else []


def _extends(new: jax.Array, old: jax.Array) -> bool:
    return new.ndim == old.ndim and new.shape[1:] == old.shape[1:] and new.shape >= old.shape


def _extended(old: jax.Array, new: jax.Array) -> jax.Array:
    """`old`, followed by the further rows of `new`, in a buffer of its own, placed as `new`."""
    old = placed_like(old, new)
    if old.shape == new.shape:
        return own_copy(old)
    start = (0,) * new.ndim
    whole = with_result_like(new, lambda x, y: lax.dynamic_update_slice(x, y, start), new, old)
    return placed_like(whole, new)
