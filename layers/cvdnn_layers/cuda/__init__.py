"""The back end for NVIDIA GPUs. This module imports without CuPy; `backend` needs it."""

from __future__ import annotations


def unavailable() -> str | None:
    """Why nothing can run on a GPU here, or None if it can."""
    try:
        import cupy
    except ImportError as fault:
        reason = "is not installed" if fault.name == "cupy" else "does not load"
        return f'CuPy {reason}: pip install ".[cuda12]", or ".[cuda13]" with a CUDA 13 driver'
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CuPy finds no NVIDIA GPU"
    except RuntimeError as fault:
        return f"CuPy finds no usable NVIDIA GPU ({fault})"
