"""What onnxruntime tells of itself, and its switches for the whole process."""

import warnings
from collections.abc import Mapping, Sequence

from cvdnn_layers import __version__
from cvdnn_layers.ops import random
from cvdnn_onnx.onnxruntime.errors import WrongValue

API_VERSION = "1.32.0"  # the release of onnxruntime whose API this follows. Programs parse it as three numbers
CPU = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[str, object]]]


def get_available_providers() -> list[str]:
    """The CPU's alone."""
    return [CPU]


def get_all_providers() -> list[str]:
    """The CPU's alone."""
    return [CPU]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"


def get_version_string() -> str:
    """The release of onnxruntime whose API this follows."""
    return API_VERSION


def get_build_info() -> str:
    """What really runs the models."""
    return f"cvdnn-onnx {__version__}, with the API of onnxruntime {API_VERSION}"


def set_seed(seed: int) -> None:
    """Make the random ops repeat their numbers, which are not onnxruntime's."""
    random.seed(seed)


def set_default_logger_severity(severity: int) -> None:
    """No effect: nothing is logged."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: nothing is logged."""


def enable_telemetry_events() -> None:
    """No effect: nothing is ever sent."""


def disable_telemetry_events() -> None:
    """No effect: nothing is ever sent."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """No effect: no library of a GPU is needed."""


def warn_of_other_providers(providers: Providers | None) -> None:
    """Like onnxruntime without a GPU, we warn of each provider that is absent, and run on the CPU."""
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, tuple | list) and provider else provider
        if not isinstance(name, str):
            raise WrongValue(f"providers holds {provider!r}, but must hold names, or pairs of a name and a dict")
        if name != CPU:
            # Programs filter this warning by onnxruntime's first words.
            message = f"Specified provider {name!r} is not in available provider names, so the model runs on the CPU"
            warnings.warn(message, stacklevel=4)
