"""Print what the package needs, for pip. With --oldest, each is pinned to the oldest version that it admits."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*[need.replace(">=", "==") if "--oldest" in sys.argv else need for need in project["dependencies"]])
