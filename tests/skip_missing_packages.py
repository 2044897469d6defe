"""A pytest plugin: what imports an optional package that is absent, or unusable, is skipped.

It is for `make test INSTALLED=1` and `make test-newest`. Without it that is a failure, so an
ordinary run cannot lose tests unnoticed.
"""

import doctest
import traceback

import pytest

OPTIONAL = {"equinox", "flax", "hypothesis", "matplotlib", "orbax", "pandas", "sklearn", "torch"}


def absent_package(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
            return error.name
        if isinstance(error, ImportError) and (error.name or "").startswith("jax._src"):
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if (importer := frame.f_globals["__name__"]).partition(".")[0] in OPTIONAL:
                return f"a release of {importer} that suits this JAX"
        in_doctest = isinstance(error, doctest.UnexpectedException)
        error = error.exc_info[1] if in_doctest else error.__cause__
    return None


def skip_if_absent(report, call):
    if report.failed and (package := absent_package(call.excinfo and call.excinfo.value)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 1, f"Skipped: {package} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return skip_if_absent(report, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return skip_if_absent((yield), call)
