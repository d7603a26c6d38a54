"""The CPU back end."""

from cvdnn_layers.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
