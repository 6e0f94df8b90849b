import compileall
import gc
import os
import platform
from importlib.metadata import version
from pathlib import Path

import pytest

from upswing.core.small_products import ANY_SIZE_FLAG

# Set before pygame is imported, here and in every process that a test starts.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# OpenBLAS's threads spin when it loads, in each of the many processes that tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The tests' programs run so briefly that compiling is most of their time, and these flags cut it to a quarter.
# XLA aborts on a flag that it no longer has, so the later ones are kept to the version that they were tried on.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    # upswing adds this one only where there are no others.
    QUICK_COMPILING += f" {ANY_SIZE_FLAG}"
# With them, two copies of an expression can round differently, if only one gets a fused multiply-add. AVX has none.
if platform.machine() == "x86_64":
    QUICK_COMPILING += " --xla_cpu_max_isa=AVX"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)

# Tracing makes many objects that last, which Python's default thresholds would search again and again.
gc.set_threshold(50_000, 20, 20)
# These go first, so that the run ends on short tests. The worker that takes them is the only one to import jax2onnx.
FIRST = ("test_docs.py", "studies/", "features/", "spaces/")


def pytest_sessionstart(session):
    # Where Python is told to write no bytecode, each process that a test starts would compile the package again.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=2)


def pytest_sessionfinish():
    # pytest and JAX each search all that the tests left behind for garbage, several times, on their way out.
    gc.freeze()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(FIRST))


@pytest.fixture
def no_workers():
    """Seeds, studies and searches do their runs in the test's own process."""
    from small_studies import in_process

    with in_process():
        yield


@pytest.fixture
def without_figures(monkeypatch):
    """For tests of reports that do not look at the figures, which take most of their time."""
    monkeypatch.setattr("upswing.analysis.report.draw_figures", lambda *arguments: {})
