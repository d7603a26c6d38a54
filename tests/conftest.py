import pytest
from hypothesis import HealthCheck, settings

import cvdnn_onnx as dnn

# Seeded, and without a deadline: an example may have to wait for a kernel to compile.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def threads():
    """`threads(n)` sets the number of threads for one test."""
    yield dnn.setNumThreads
    dnn.setNumThreads(-1)
