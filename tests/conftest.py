import gc
import itertools
import math
import os
import shutil
import sys

import pytest

_numbers = itertools.count()


def _skip_if_a_package_is_missing(report, error):
    if isinstance(error, ModuleNotFoundError) and not error.name.startswith("bridge"):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A machine with a GPU need have only CuPy, NumPy and pytest."""
    report = yield
    if item.get_closest_marker("gpu") and call.excinfo:
        _skip_if_a_package_is_missing(report, call.excinfo.value)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if collector.config.option.markexpr == "gpu" and report.failed:
        _skip_if_a_package_is_missing(report, report.call.excinfo.value.__cause__)
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Empty at the start of a run, and shared by its workers."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["BRIDGE_CACHE_DIR"] = str(run / "cache")


@pytest.fixture(scope="session", autouse=True)
def _no_repeated_work():
    """Each process that a test starts would compile its libraries again, and each full collection
    would go through all that the test modules have imported."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    gc.freeze()


@pytest.fixture(autouse=True)
def home(request, tmp_path_factory, monkeypatch):
    """Where the Julia environment would be. Tests that are not marked `julia` find none there."""
    if request.node.get_closest_marker("julia"):
        return None
    for name in ("PYTHON_JULIACALL_EXE", "PYTHON_JULIACALL_PROJECT", "BRIDGE_ENGINE"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path_factory.getbasetemp() / f"julia-{next(_numbers)}"
    monkeypatch.setenv("BRIDGE_JULIA_HOME", str(folder))
    # Another test may have started Julia in this process.
    monkeypatch.setattr("bridge.engines.julia.runtime._package", None)
    monkeypatch.delitem(sys.modules, "juliacall", raising=False)
    return folder


@pytest.fixture(autouse=True)
def _no_kept_solvers():
    """A solver that one test has left would keep its device in the next."""
    from bridge.solving import reuse

    reuse.forget()


def use_device(name, monkeypatch):
    """Send every solve that names no back end to this device, and return its back end."""
    from bridge import cuda
    from bridge.engines.builtin import engine
    from bridge.engines.builtin.targets import cuda as target

    if name == "gpu" and target.missing():
        pytest.skip(f"no GPU: {target.missing()}")
    if name == "cuda-on-host":
        if sys.platform != "linux" or not shutil.which("c++"):
            pytest.skip("running the CUDA text on the host takes Linux and a C++ compiler")
        import host_cuda

        monkeypatch.setattr(target, "cupy", lambda: host_cuda)
        monkeypatch.setattr(target, "missing", lambda: None)
    monkeypatch.setattr(engine, "FEWEST_FOR_A_GPU", math.inf if name == "cpu" else 1)
    return cuda.CPU() if name == "cpu" else cuda.CUDABackend()


CUDA_DEVICES = ["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *CUDA_DEVICES])
def device(request, monkeypatch):
    """Runs the test on the CPU target, on the CUDA text on the host, and on a real GPU."""
    return use_device(request.param, monkeypatch)


@pytest.fixture(params=CUDA_DEVICES)
def cuda_device(request, monkeypatch):
    return use_device(request.param, monkeypatch)
