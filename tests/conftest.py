import os
import sys
from collections import Counter
from zlib import crc32

import pytest
from hypothesis import HealthCheck, settings

import cvdnn_onnx as dnn
from cvdnn_layers.jit import target
from cvdnn_layers.symbolic import Unrecordable
from cvdnn_onnx.planner import replay

# Any CPU can run another's tiles, if slowly: 4 lanes and 32 registers are Arm's.
if registers := os.getenv("TEST_VECTOR_REGISTERS"):
    target.TARGET = target.TARGET._replace(registers=int(registers))

# The fuzzer limits its children's address space, which only Linux enforces.
collect_ignore = [] if sys.platform == "linux" else ["fuzz/test_fuzz.py"]

# Seeded, and without a deadline: an example may have to wait for a kernel to compile.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run every test, on one Nth of its cases")


def pytest_collection_modifyitems(config, items):
    if (step := config.getoption("sample")) == 1:
        return
    cases, kept = Counter(), []
    for item in sorted(items, key=lambda item: crc32(item.name.encode())):  # a fixed step could miss a whole parameter
        if cases[item.function] % step == 0:
            kept.append(item)
        cases[item.function] += 1
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = sorted(kept, key=items.index)
    for function in cases:
        if own := getattr(function, "_hypothesis_internal_use_settings", None):
            examples = max(own.max_examples // step, 2)  # the first is always the simplest
            function._hypothesis_internal_use_settings = settings(own, max_examples=examples)


@pytest.fixture(autouse=True)
def fallbacks():
    """Users would see only a slower new size. Here a native layer must be recordable, and none may fail by a bug."""
    replay.fallback_observers[:] = [(seen := []).append]
    yield seen
    assert not [fall for fall in seen if fall.native or not isinstance(fall.fault, Unrecordable)]


@pytest.fixture
def threads():
    """`threads(n)` sets the number of threads for one test."""
    yield dnn.setNumThreads
    dnn.setNumThreads(-1)


@pytest.fixture
def limits():
    """`limits(name=value)` sets limits for one test."""
    before = dnn.getLimits()
    yield dnn.setLimits
    dnn.setLimits(**before)
