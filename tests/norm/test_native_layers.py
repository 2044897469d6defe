"""The kernels of batch norm and smooth L1, and the transformations around them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, needs_cpu_kernels

import jaxopt_kernels as jk

pytestmark = needs_cpu_kernels
# Rows, channels and run, around the vector width and the sides of a block.
SHAPES = [(1, 1, 1), (7, 15, 1), (259, 1025, 1), (4099, 17, 1), (3, 65, 17), (70, 3, 1023)]
SHAPES += [(1, 2, 70_001), (300, 5, 2), (3, 7, 200_003)]  # The last is streamed to memory.


def normalize(backend, x, scale, bias, eps=1e-5, training=True):
    stats = jnp.linspace(-1, 1, len(scale)), jnp.linspace(1, 2, len(scale))
    options = {"training": training, "axis": 1, "eps": eps, "update_rate": 1, "backend": backend}
    return jk.batch_norm(x, scale, bias, stats, **options)


def both_ways(backend, dy, *args):
    y, pull_back, stats = jax.vjp(functools.partial(normalize, backend), *args, has_aux=True)
    return y, stats, pull_back(dy)


def inputs(shape, dtype=jnp.float32, mean=0.0):
    rng = np.random.default_rng(0)
    dy, x = (jnp.asarray(rng.normal(center, 1, shape), dtype) for center in (0, mean))
    return dy, x, *jnp.asarray(rng.uniform(1, 2, (2, shape[1])), jnp.float32)


@pytest.mark.quick_only(", 17")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "mean", "tolerance"),
    [(jnp.float32, 1e4, 2e-6), (jnp.bfloat16, 3, 2**-8), (jnp.float16, 3, 2**-11)],
)
def test_batch_norm_against_float64(x64, shape, dtype, mean, tolerance):
    args = inputs(shape, dtype, mean)
    y, stats, (dx, *d_vectors) = jax.jit(both_ways, static_argnums=0)("native", *args)
    dy, x, scale, bias = map(np.float64, args)
    average = functools.partial(np.mean, axis=(0, 2), keepdims=True)
    deviation = np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    unit = (x - average(x)) / deviation
    exact_dx = scale[:, None] / deviation * (dy - average(dy) - unit * average(dy * unit))
    assert y.dtype == dx.dtype == dtype
    assert_close((y, dx), (unit * scale[:, None] + bias[:, None], exact_dx), tolerance)
    assert_close(d_vectors, [(dy * unit).sum((0, 2)), dy.sum((0, 2))], 2e-6)
    assert_close(list(stats), [x.mean((0, 2)), x.var((0, 2))], 2e-7)
    frozen = (normalize(b, *args[1:], training=False)[0] for b in ("native", "xla"))
    assert_close(*frozen, 2 * tolerance)


def test_a_first_sample_far_from_the_rest_costs_no_digits():
    x = np.float32(np.random.default_rng(0).normal(1e4, 1e-2, (1_000_000, 1)))
    x[0] = 0
    _, stats = normalize("native", x, jnp.ones(1), None)
    assert_close(list(stats), [np.float64(x).mean(0), np.float64(x).var(0)], 1e-6)


def loss(backend, *args):
    y = normalize(backend, *args)[0]
    return jnp.sum(jnp.sin(y) * jnp.arange(1.0, y.size + 1).reshape(y.shape))


ALL = (0, 1, 2, 3)


def doubled(f):
    return lambda x, *rest: jax.vmap(lambda x: f(x, *rest))(jnp.stack([x, x * x]))


def scanned(f):
    return lambda *args: jax.lax.scan(lambda sum, _: (sum + f(*args), None), 0.0, length=2)[0]


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(f, ALL),
    "grad_of_scale_alone": lambda f: jax.grad(f, 1),
    "forward_mode": lambda f: lambda *args: jax.jvp(f, args, args),
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "reverse_twice": lambda f: jax.jacrev(jax.grad(f), ALL),
    "forward_twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "reverse_of_forward": lambda f: jax.grad(lambda *args: jax.jvp(f, args, args)[1], ALL),
    "vmap_of_grad": lambda f: doubled(jax.grad(f, ALL)),
    "grad_of_vmap": lambda f: jax.grad(lambda *args: doubled(f)(*args).sum(), ALL),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), ALL),
    "transposed_pullback": lambda f: (
        lambda *args: jax.linear_transpose(jax.vjp(f, *args)[1], 1.0)(args)
    ),
    "scan": lambda f: jax.grad(scanned(f), ALL),
}


@pytest.mark.quick_only("^grad")
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_batch_norm_transforms_as_on_xla(name):
    args = *inputs((4, 32, 1))[1:], jnp.float32(0.1)  # A shape on which "auto" runs every kernel.
    backend = "native" if name in ("grad", "grad_of_scale_alone", "checkpoint", "scan") else "auto"
    if backend == "auto":
        with pytest.raises(RuntimeError, match=r"backend='native' cannot run .*batch_norm on x"):
            jax.jit(TRANSFORMATIONS[name](functools.partial(loss, "native"))).lower(*args)
    ours, xla = (TRANSFORMATIONS[name](functools.partial(loss, b)) for b in (backend, "xla"))
    expected = jax.jit(xla)(*args)
    assert_close(jax.jit(ours)(*args), expected, 2e-5)
    if name in ("grad", "forward_mode"):
        assert_close(ours(*args), expected, 2e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, scanned])
def test_both_directions_run_natively(wrap):
    gradient = jax.jit(jax.value_and_grad(wrap(functools.partial(loss, "native"))))
    text = gradient.lower(*inputs((4, 2, 3))[1:]).as_text()
    counts = [text.count(f"@jk_channel_{x}") for x in ("moments", "cotangent_sums", "affine")]
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("size", [2**16, 2**16 + 17, 200_003])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(jnp.float64, 1e-13), (jnp.float32, 2e-7), (jnp.bfloat16, 2**-7), (jnp.float16, 2**-10)],
)
def test_the_smooth_l1_sum_against_numpy(x64, size, dtype, tolerance):
    x, target = jnp.asarray(np.random.default_rng(0).normal(size=(2, size)), dtype)
    mean = functools.partial(jk.smooth_l1_loss, reduction="mean")
    both = jax.jit(jax.value_and_grad(lambda *args: mean(*args) * 1024))
    assert both.lower(x, target, 0.5).as_text().count("@jk_smooth_l1") == 2
    d = np.float64(x) - np.float64(target)
    for beta in (0.0, 0.5):
        inside, width = abs(d) < beta, beta or 1
        value = np.where(inside, d * d / (2 * width), abs(d) - beta / 2).mean()
        slope = np.where(inside, d / width, np.sign(d)) / size
        assert_close(both(x, target, beta), (1024 * value, 1024 * slope), tolerance)


def test_the_smooth_l1_sum_transforms_and_shows_a_nan():
    x = jnp.tile(jnp.array([0.5, 3.0]), 2**15)
    total = jax.jit(lambda x, beta=1.0: jk.smooth_l1_loss(x, 0 * x, beta, reduction="sum"))
    assert jax.vmap(total)(jnp.stack([x, 0 * x])).tolist() == [2.625 * 2**15, 0]
    assert jax.hessian(lambda a: total(a * x))(1.0) == 0.25 * 2**15
    assert jax.grad(total, 1)(x, 1.0) == -0.625 * 2**15
    assert jax.grad(lambda t: jk.smooth_l1_loss(x, t, reduction="sum"))(0 * x)[:2].tolist() == [
        -0.5,
        -1,
    ]
    assert jax.linear_transpose(jax.vjp(total, x)[1], 1.0)((x,)) == (3.25 * 2**15,)
    assert jnp.isnan(total(x.at[-1].set(jnp.nan)))


def test_export_with_a_symbolic_batch_size():
    def results(x):
        frozen, trained = (
            normalize("auto", x, jnp.ones(32), None, training=t) for t in (False, True)
        )
        return frozen, trained, jk.smooth_l1_loss(x, x * x, reduction="mean")

    x, batch = inputs((5, 32))[1], jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), "f")
    assert_close(jax.export.export(jax.jit(results))(batch).call(x), jax.jit(results)(x))


@pytest.mark.parametrize("shape", [(40, 3, 1), (40, 3, 2)])
def test_short_rows_that_auto_shares_with_xla(shape):
    auto, xla = (jax.jit(both_ways, static_argnums=0)(b, *inputs(shape)) for b in ("auto", "xla"))
    assert_close(auto, xla)
