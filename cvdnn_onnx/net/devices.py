"""OpenCV's backends and targets, and what each means here."""

from __future__ import annotations

from typing import Any

import numpy as np

from cvdnn_layers.base import Array, error

# Each position is the constant's value.
BACKENDS = "DEFAULT HALIDE INFERENCE_ENGINE OPENCV VKCOM CUDA WEBNN TIMVX CANN".split()
TARGETS = "CPU OPENCL OPENCL_FP16 MYRIAD VULKAN FPGA CUDA CUDA_FP16 HDDL NPU CPU_FP16".split()
CONSTANTS = {
    f"{prefix}_{name}": value
    for prefix, names in [("DNN_BACKEND", BACKENDS), ("DNN_TARGET", TARGETS), ("ENGINE", ["AUTO", "OPENCV", "ORT"])]
    for value, name in enumerate(names)
}


def named(kind: str, names: list[str], value: Any) -> str:
    if value not in range(len(names)):
        raise error(f"the {kind.lower()} is {value!r}, but must be one of the DNN_{kind}_* constants")
    return names[int(value)]


def choose(backend: str, target: str) -> tuple[bool, str | None]:
    """Whether to run on CUDA, and why the wish cannot be met, if it cannot."""
    if backend not in ("DEFAULT", "OPENCV", "CUDA"):
        return False, f"DNN_BACKEND_{backend} is not available"
    if target.startswith("CUDA") and backend != "OPENCV":
        from cvdnn_layers.cuda import unavailable

        if not (reason := unavailable()):
            return True, None
        remedy = "" if "pip install" in reason else '; it needs a GPU and pip install ".[cuda12]"'
        return False, f"CUDA is not available ({reason}{remedy})"
    return False, None if target.startswith(("CPU", "CUDA")) else f"DNN_TARGET_{target} is not available"


def getAvailableTargets(be: int) -> Array:
    """The targets that this backend can run on here."""
    backend = named("BACKEND", BACKENDS, be)
    target = "CUDA" if backend == "CUDA" else "CPU"
    return np.array([] if choose(backend, target)[1] else [TARGETS.index(target)], np.int32)
