"""`python -m jaxopt_kernels --check`, on small arrays."""

import functools

import pytest
from support import BUILD, needs_native

import jaxopt_kernels as jk
from jaxopt_kernels import __main__ as command
from jaxopt_kernels._src import self_check
from jaxopt_kernels._src.backend import library

pytestmark = needs_native


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.stock_xla
def test_it_runs_every_kernel_of_a_gpu_and_passes(monkeypatch, capsys):
    called, call = set(), library.call

    def recorded(name, *args, **options):
        called.add(name)
        return call(name, *args, **options)

    monkeypatch.setattr(library, "call", recorded)
    assert command._check(scale=16)
    assert capsys.readouterr().out.count(" ms  ok\n") == 16
    assert set(BUILD.kernels) - library.CPU_ONLY <= called <= set(BUILD.kernels)


def wrong_rate(rate, backend, **options):
    return jk.momentum(rate * (1.001 if backend == "native" else 1), backend=backend, **options)


@pytest.mark.parametrize(
    ("make", "fault"),
    [(wrong_rate, "the gap is over"), (functools.partial(jk.lamb, per_slice_mask=True), "by row")],
)
def test_it_reports_a_kernel_that_is_wrong_or_cannot_run(monkeypatch, capsys, make, fault):
    case = self_check.Case("spoiled", self_check._dense(4, make))
    monkeypatch.setattr(self_check, "cases", lambda _: [case])
    assert not command._check(scale=4)
    printed = capsys.readouterr().out
    assert fault in printed and printed.endswith("1 failed.\n")
