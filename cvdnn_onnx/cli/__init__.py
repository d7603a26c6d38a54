"""The `cvdnn-onnx` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from functools import cache

from cvdnn_layers.base import error
from cvdnn_onnx.cli.commands import app
from cvdnn_onnx.cli.terminal import tell

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a finding, or with 2 if the command could not do its job."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        tell_once = cache(tell)
        warnings.showwarning = lambda message, *_, **__: tell_once("warning", str(message))
        try:
            app(arguments, prog_name="cvdnn-onnx")
        except (error, OSError, MemoryError) as refusal:
            tell("error", str(refusal) or type(refusal).__name__)
            sys.exit(2)
