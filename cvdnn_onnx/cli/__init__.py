"""The `cvdnn-onnx` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache

from cvdnn_layers.base import error
from cvdnn_onnx.cli.commands import app
from cvdnn_onnx.cli.terminal import tell
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.problems import lines_of

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a finding, or with 2 if the command could not do its job."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        tell_once = lru_cache(256)(tell)
        warnings.showwarning = lambda message, *_, **__: tell_once("warning", str(message))
        try:
            guarded(app, "the command")(arguments, prog_name="cvdnn-onnx")
        except (error, OSError) as refusal:
            tell("error", *(line or type(refusal).__name__ for line in lines_of(refusal)))
            sys.exit(2)
