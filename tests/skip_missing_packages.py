"""A pytest plugin for `make test INSTALLED=1`: what imports an absent optional package is skipped.

Without it that is a failure, so an ordinary run cannot lose tests unnoticed.
"""

import doctest

import pytest

OPTIONAL = {"equinox", "flax", "hypothesis", "matplotlib", "orbax", "sklearn", "torch"}


def absent_package(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
            return error.name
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
