"""Standing in for the onnxruntime package: for `import`, and for the checks that libraries make before they import."""

import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from cvdnn_onnx.onnxruntime.environment import API_VERSION, get_build_info

NAME = "onnxruntime"
OURS = "cvdnn_onnx.onnxruntime"


class _Distribution(metadata.Distribution):
    """Without it, ultralytics would find no onnxruntime installed, and call pip."""

    def read_text(self, filename: str) -> str | None:
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {API_VERSION}\nSummary: {get_build_info()}\n",
            "top_level.txt": f"{NAME}\n",
        }
        return files.get(filename)

    def locate_file(self, path: object) -> Path:
        return Path(__file__).parents[1] / str(path)


class _Finder(metadata.DistributionFinder):
    def find_spec(self, *_: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[metadata.Distribution]:
        context = context or self.Context()
        if (context.name or NAME).lower() == NAME and context.path is sys.path:  # not a search of some other folder
            yield _Distribution()


def install() -> None:
    """Make `import onnxruntime` give this package, in this process. Call it before the library that uses it."""
    for name in list(sys.modules):
        if _is_within(name, NAME):
            del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if _is_within(name, OURS):
            sys.modules[NAME + name.removeprefix(OURS)] = module
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")
