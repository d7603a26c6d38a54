"""The kernels' cache on disk, seen from new processes that run a copy of the installed packages."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cvdnn_layers
import cvdnn_onnx
from models import node_model, randn

SCRIPT = """
import os, sys, numpy as np, cvdnn_onnx
from cvdnn_layers import compiling

assert compiling.__file__.startswith(os.getcwd())
compiling.observers.append(print)
x = np.linspace(-1, 1, 4096, dtype=np.float32)
for op in sys.argv[1:]:
    expected = {"Relu": np.maximum(x, 0), "Neg": -x, "Abs": abs(x)}[op]
    assert (cvdnn_onnx.readNetFromONNX(op + ".onnx").forward(x) == expected).all(), op
"""
OPS = ["Relu", "Neg", "Abs"]  # variants of one kernel


def start(install, *ops, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")} | variables
    command = [sys.executable, "-c", SCRIPT, *(ops or OPS[:1])]
    return subprocess.Popen(command, cwd=install, env=environment, stdout=subprocess.PIPE, text=True)


def compiled(process):
    """The kernels that a process had to compile. It checks its own results."""
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.split()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """An installation whose cache three processes filled at once, each in its own order."""
    folder = tmp_path_factory.mktemp("installed")
    for package in cvdnn_onnx, cvdnn_layers:
        source = Path(package.__file__).parent
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("*.nb?"))
    for op in OPS:
        (folder / f"{op}.onnx").write_bytes(node_model(op, randn(4096)).SerializeToString())
    racers = [start(folder, *OPS[i:], *OPS[:i]) for i in range(len(OPS))]
    assert any([*map(compiled, racers)])
    return folder


@pytest.fixture
def install(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "installed")


def test_a_cache_that_was_filled_in_a_race_is_whole_and_right(install):
    assert compiled(start(install, *OPS)) == []


def test_an_upgrade_of_a_helpers_source_compiles_anew(install):
    with (install / "cvdnn_layers/kernels/vectors.py").open("a") as helper:
        helper.write("# a new release\n")
    assert compiled(start(install))


def test_a_damaged_entry_compiles_anew(install):
    for entry in install.rglob("*.nbc"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert compiled(start(install))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other CPU is the plainest x86")
def test_two_kinds_of_cpu_share_a_folder(install):
    assert compiled(start(install, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2"))
    assert compiled(start(install)) == []


def test_nowhere_to_write(install):
    # Permissions do not stop root, but nobody can make a folder where a file is.
    shutil.rmtree(blocked := install / "cvdnn_layers/kernels/__pycache__")
    blocked.touch()
    assert compiled(start(install, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)))
    assert not any(install.rglob("*.nb?"))
