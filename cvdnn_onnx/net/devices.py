"""OpenCV's backends and targets, and what each means here."""

import numpy as np

from cvdnn_layers.base import Array, error

# Each position is the constant's value. CPU_16BIT is ours.
BACKENDS = "DEFAULT HALIDE INFERENCE_ENGINE OPENCV VKCOM CUDA WEBNN TIMVX CANN".split()
TARGETS = "CPU OPENCL OPENCL_FP16 MYRIAD VULKAN FPGA CUDA CUDA_FP16 HDDL NPU CPU_FP16 CPU_16BIT".split()
TARGET_NAMES = {"cpu": "CPU", "cpu16": "CPU_16BIT", "cuda": "CUDA"}  # as `--target` and the tools take them


def named(kind: str, names: list[str], value: int) -> str:
    if value not in range(len(names)):
        raise error(f"the {kind.lower()} is {value!r}, but must be one of the DNN_{kind}_* constants")
    return names[int(value)]


def target_id(name: str) -> int:
    if name not in TARGET_NAMES:
        raise error(f"the target is {name!r}, but must be one of {', '.join(TARGET_NAMES)}")
    return TARGETS.index(TARGET_NAMES[name])


def complaint(backend: str, target: str, final: bool) -> str | None:
    """Why this wish cannot be met, if it cannot. Until it is `final`, half a wish for CUDA may yet be taken back."""
    if backend not in ("DEFAULT", "OPENCV", "CUDA"):
        return f"DNN_BACKEND_{backend} is not available"
    if not target.startswith(("CPU", "CUDA")):
        return f"DNN_TARGET_{target} is not available"
    on_gpu = target.startswith("CUDA")
    wished = (on_gpu or backend == "CUDA") if final else (on_gpu and backend != "OPENCV")
    return "CUDA is not available (this release has no GPU back end)" if wished else None


def getAvailableTargets(be: int) -> Array:
    """The targets that this backend can run on."""
    ours = named("BACKEND", BACKENDS, be) in ("DEFAULT", "OPENCV")
    return np.array([TARGETS.index("CPU")] if ours else [], np.int32)
