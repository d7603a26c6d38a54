"""Where the models and the figures are kept, and which machine the figures are from."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".benchmark"
SUITES = {
    "layers": "Deconvolution layers",
    "decoders": "Decoders",
    "everyday": "Everyday networks",
    "int8": "int8 files",
}
PEER_PACKAGES = {
    "OpenCV": "opencv-python-headless",
    "onnxruntime": "onnxruntime",
    "OpenVINO": "openvino",
    "ncnn": "ncnn",
    "MNN": "MNN",
    "torch": "torch",
}
FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512vnni": "VNNI", "avx512bf16": "bfloat16", "amx-tile": "AMX"}

Rows = dict[str, dict[str, Any]]  # by model


def machine(threads: int) -> dict[str, Any]:
    from llvmlite import binding

    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    present = binding.get_host_cpu_features()
    return {
        "cpu": named[1] if named else platform.machine(),
        "core": binding.get_host_cpu_name(),
        "features": [name for feature, name in FEATURES.items() if present.get(feature)],
        "threads": threads,
        "peers": {name: version(package) for name, package in PEER_PACKAGES.items()},
    }


def home(folder: Path, quick: bool) -> Path:
    """A quick run's figures are kept apart, so that they never reach the docs."""
    return folder / ("quick" if quick else "results")


def save(path: Path, threads: int, rows: Rows) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine(threads), "rows": rows}, indent=1))
