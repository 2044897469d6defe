"""Checkpoints in state format 1 must keep loading, and must keep their meaning."""

import jax
import pytest
from flax import serialization
from saved.write import CASES, FOLDER
from support import BACKENDS, assert_close, assert_same_bits, minus

each_file = pytest.mark.parametrize(
    "name", sorted({*CASES, *(path.stem for path in FOLDER.glob("*.msgpack"))})
)


def read(name):
    return serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())


@each_file
def test_it_has_the_fields_shapes_and_dtypes_of_a_new_state(name):
    # Loading checks no shape or dtype, and drops what it is not asked for.
    def layout(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

    saved, new = read(name)["run"], jax.eval_shape(CASES[name].start)
    assert layout(saved) == layout(serialization.to_state_dict(new))
    assert tuple(saved["state"]) == new["state"]._fields  # Some checkpoints go by position.


@pytest.mark.parametrize("backend", BACKENDS)
@each_file
def test_it_loads_whole_and_steps_as_it_did(name, backend):
    case, saved = CASES[name], read(name)
    run = serialization.from_state_dict(jax.eval_shape(case.start), saved["run"])
    assert_same_bits(serialization.to_state_dict(run), saved["run"])

    stepped = jax.jit(case.step, static_argnums=2)(run, saved["input"], backend)
    stepped = serialization.to_state_dict(stepped)
    assert_close(minus(stepped, saved["run"]), minus(saved["next"], saved["run"]), 1e-4)
