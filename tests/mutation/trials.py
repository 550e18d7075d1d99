"""Runs tests in a fresh process: to learn what each one covers, or to find one that fails."""

import contextlib
import hashlib
import inspect
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import coverage
import jax
import pytest

# A server imports the libraries once. Each fork of it imports the package as it then stands.
FORKS = multiprocessing.get_context("forkserver")
LIBRARIES = "chex equinox flax.linen flax.nnx haiku hypothesis optax pandas sklearn.linear_model"
FORKS.set_forkserver_preload([__name__, *LIBRARIES.split()])
OPTIONS = ["--quiet", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:xdist"]
OPTIONS += ["-W", "ignore::coverage.exceptions.CoverageWarning"]


def function_of(test):
    return test.partition("[")[0]


def _in_a_fork(function, *args):
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(function, *args).result()


def _digest(item):
    source = inspect.getsource(item.function) if isinstance(item, pytest.Function) else ""
    return hashlib.sha256((item.nodeid + source).encode()).hexdigest()[:12]


class _Profiler:
    def __init__(self, known):
        self.known, self.found, self.failed, self.previous = known, {}, set(), ""
        self.coverage = coverage.Coverage(data_file=None, include="symoptax/*")

    def pytest_collection_modifyitems(self, items):
        known = {entry["digest"]: entry for entry in self.known.values()}
        self.found = {item.nodeid: known.get(_digest(item)) for item in items}
        items[:] = [item for item in items if not self.found[item.nodeid]]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        # A function that JAX has traced before runs none of its lines.
        sibling = function_of(item.nodeid) == function_of(self.previous)
        if not sibling:
            jax.clear_caches()
        start = time.process_time() + os.times().children_user
        with self.coverage.collect():
            outcome = yield
        seconds = time.process_time() + os.times().children_user - start
        data = self.coverage.get_data()
        lines = {os.path.relpath(f): data.lines(f) for f in data.measured_files() if data.lines(f)}
        self.coverage.erase()
        if sibling and not lines:
            lines, seconds = (self.found[self.previous][key] for key in ("lines", "seconds"))
        self.found[item.nodeid] = {"digest": _digest(item), "seconds": seconds, "lines": lines}
        self.previous = item.nodeid
        return outcome


def _profile(selection, known):
    profiler = _Profiler(known)
    pytest.main([*OPTIONS, *selection], [profiler])
    return {test: x for test, x in profiler.found.items() if x and test not in profiler.failed}


def profile(selection, known):
    """The seconds and the lines of each test that passes. Those `known` run only if changed."""
    return _in_a_fork(_profile, selection, known)


class _Watcher:
    def __init__(self, seconds):
        self.seconds, self.tests, self.failure = seconds, [], None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        by_name = {item.nodeid: item for item in items}  # Not every name can be an argument.
        items[:] = [by_name[test] for test in self.tests if test in by_name]

    def pytest_collectreport(self, report):
        if report.failed:
            self.failure = self.failure or report.nodeid

    def pytest_runtest_logreport(self, report):
        self.pytest_collectreport(report)
        if report.when == "teardown" and time.process_time() > self.seconds:
            pytest.exit("out of time")


def _first_failure(tests, seconds):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (3 * seconds, 3 * seconds))  # For an endless loop.
    watcher = _Watcher(seconds)
    with open(os.devnull, "w") as void, contextlib.redirect_stdout(void):
        os.dup2(void.fileno(), 2)
        # Collecting every file takes longer than the first few tests, which catch most faults.
        for watcher.tests in filter(None, (tests[:8], tests[8:])):
            files = {test.partition("::")[0] for test in watcher.tests}
            if status := pytest.main([*OPTIONS, "--exitfirst", "--tb=no", *files], [watcher]):
                assert watcher.failure or status == pytest.ExitCode.INTERRUPTED, status
                break
    return watcher.failure


def first_failure(tests, seconds):
    """The first test to fail within these CPU seconds, or None. A crash does not count."""
    with contextlib.suppress(BrokenProcessPool):
        return _in_a_fork(_first_failure, tests, seconds)
