"""The kernels' cache on disk, seen from new processes that run a copy of the installed packages."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import llvmlite
import numpy as np
import pytest

import cvdnn_layers
import cvdnn_onnx
from cvdnn_layers.jit import compiler, elf, ir, loader, workers
from cvdnn_layers.jit.target import TARGET
from models import needs_links, node_model, randn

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
WITHOUT_THE_COMPILER = "import sys; sys.modules['numba.core'] = sys.modules['llvmlite.binding'] = None"
PLAINEST_X86 = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM loads the code")
on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86 Linux")


def start(install, *ops, first="", **variables):
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "CVDNN_"))
    } | variables
    command = [sys.executable, "-c", first + SCRIPT, *(ops or OPS[:1])]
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
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("*.jit", "*.draft"))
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


@pytest.mark.parametrize("file", ["jit/vectors.py", "cpu/gemm/microkernel.py"])
def test_an_upgrade_of_a_helpers_source_compiles_anew(install, file):
    with (install / "cvdnn_layers" / file).open("a") as helper:
        helper.write("# a new release\n")
    assert compiled(start(install))


@needs_links
def test_an_upgrade_of_the_compiler_compiles_anew(install):
    shutil.copytree(Path(llvmlite.__file__).parent, install / "llvmlite", copy_function=os.symlink)
    text = (version := install / "llvmlite/_version.py").read_text()
    version.unlink()
    version.write_text(text + "# a new release\n")
    assert compiled(start(install))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]], ids=["cut", "bit"]
)
def test_a_damaged_entry_compiles_anew(install, damage):
    for entry in install.rglob("*.jit"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert {"run_table", "worker_loop"} < set(compiled(start(install)))
    assert compiled(start(install)) == []


@on_linux
def test_a_warm_start_needs_neither_numba_nor_llvm(install):
    assert compiled(start(install, *OPS, first=WITHOUT_THE_COMPILER)) == []


def test_a_warm_start_does_not_ask_onnx_for_its_schemas(install):
    assert compiled(start(install, *OPS, first="import onnx.defs; del onnx.defs.has, onnx.defs.get_schema")) == []


def test_llvm_loads_what_our_loader_declines(install):
    declining = "from cvdnn_layers.jit import elf; elf.load = lambda name, code: None"
    assert compiled(start(install, *OPS, first=declining)) == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other CPU is the plainest x86")
def test_two_kinds_of_cpu_share_a_folder(install):
    assert compiled(start(install, **PLAINEST_X86))
    assert compiled(start(install, **PLAINEST_X86)) == []
    assert compiled(start(install)) == []


@on_x86_linux
def test_machines_of_one_kind_share_their_kernels(install):
    def machine(*features):
        return f"from cvdnn_layers.jit import cpus, host; host.cpu = lambda: cpus.Cpu(cpus.X86, {features})"

    assert {"run_table", "worker_loop"} < set(compiled(start(install, first=machine("sse3"))))
    assert compiled(start(install, first=machine("sse3", "ssse3", "sse4a"))) == []


@pytest.mark.skipif(not workers.can_start(), reason="this program is not Python")
@pytest.mark.parametrize("executable", [sys.executable, "/absent/python"], ids=["workers", "no workers"])
def test_a_batch_of_kernels_is_compiled_with_or_without_workers(install, executable):
    batch = f"""
import sys; sys.executable = {executable!r}
from cvdnn_layers import threads; threads.count = 2
import numpy as np
from cvdnn_layers.jit import compiler, ir, loader

def put(y: ir.Value, variant):
    ir.ints(y)[variant] = variant

here, compile_here = [], compiler.object_code
compiler.object_code = lambda *job: here.append(job) or compile_here(*job)
loader.load(kernels := [loader.kernel_for(put, i) for i in range(8)])
assert len(here) == {0 if executable == sys.executable else 8}
import ctypes
y = np.zeros(8, np.int64)
for kernel in kernels:
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(ctypes.c_int64.from_address(kernel).value)(y.ctypes.data)
assert y.tolist() == list(range(8))
sys.exit()"""
    compiled(start(install, first=batch))
    assert len(list(install.rglob("put_*.jit"))) == 8


def test_vector_kernels_compile_without_importing_numba(install, tmp_path):
    assert compiled(start(install, first="import sys; sys.modules['numba.core'] = None", NUMBA_CACHE_DIR=str(tmp_path)))


def test_releases_that_are_only_bytecode_keep_their_kernels_apart(install):
    no_sources = (
        "import pathlib; pathlib.Path.rglob = lambda *_: []; import cvdnn_layers; cvdnn_layers.__version__ += '{}'"
    )
    assert [bool(compiled(start(install, first=no_sources.format(end)))) for end in "aab"] == [True, False, True]


CTRL_C_AT_ANY_MOMENT = """
import inspect, signal, sys, numpy as np, cvdnn_onnx
signal.signal(signal.SIGINT, signal.default_int_handler)
net, x, interrupts = cvdnn_onnx.createLayer("LeakyRelu", {"alpha": 3.0}), -np.ones(64, np.float32), 0

def interrupt_after(calls):
    def count(frame, *_):
        nonlocal calls
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be closing, and Python ignores what is raised then
            return
        if (calls := calls - 1) == 0:
            signal.raise_signal(signal.SIGINT)
    sys.setprofile(count)

for trial in range(60):
    try:
        interrupt_after(int(1.2**trial) * 7)
        net.forward(x)
    except KeyboardInterrupt:
        interrupts += 1
    sys.setprofile(None)
assert interrupts > 20 and (net.forward(x) == -3).all()
"""


def test_ctrl_c_on_a_cold_cache_leaves_the_process_usable(install, tmp_path):
    compiled(start(install, first=CTRL_C_AT_ANY_MOMENT, NUMBA_CACHE_DIR=str(tmp_path / "cold")))


def test_only_reading_a_model_stores_no_kernel(install, tmp_path):
    only_read = "import cvdnn_onnx; cvdnn_onnx.readNetFromONNX('Relu.onnx'); raise SystemExit"
    compiled(start(install, first=only_read, NUMBA_CACHE_DIR=str(tmp_path / "unused")))
    assert all(entry.name.startswith("op_") for entry in (tmp_path / "unused").rglob("*.jit"))


def test_a_chosen_folder_is_the_only_one_used(install, tmp_path):
    assert compiled(start(install, NUMBA_CACHE_DIR=str(tmp_path / "chosen")))
    assert any((tmp_path / "chosen").rglob("*.jit"))


def test_a_read_only_cache_is_read(install, tmp_path):
    read_only = (
        "import pathlib; pathlib.Path.touch = pathlib.Path.write_bytes = lambda path, *_: open(path.parent, 'w')"
    )
    assert compiled(start(install, first=read_only, XDG_CACHE_HOME=str(tmp_path))) == []


def test_nowhere_to_write(install):
    # Permissions do not stop root, but nobody can make a folder where a file is.
    shutil.rmtree(blocked := install / "cvdnn_layers/__pycache__")
    blocked.touch()
    assert compiled(start(install, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)))
    assert not any(install.rglob("*.jit"))


def clear(address: ir.Value, count: ir.Value):
    ir.intrinsic("memset", ir.INT, address.raw, ir.INT32(0), count.raw)


@pytest.fixture(scope="module")
def code():
    """The object file of a kernel that calls the C library."""
    return compiler.object_code(loader.llvm_ir(clear, None, "clear"), TARGET)


@on_linux
def test_loaded_code_runs_and_is_not_writable(code):
    address, data = elf.load("clear", code), np.full(4, 7, np.uint8)
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address)(data.ctypes.data, 3)
    assert data.tolist() == [0, 0, 0, 7]
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        assert line.split()[1] == "r-xp" or not first <= address < stop


@on_x86_linux
def test_the_loader_declines_what_it_does_not_know(code):
    assert elf.load("clear", code[:18] + struct.pack("<H", 183) + code[20:]) is None  # for ARM
    assert elf.load("clear", code.replace(b"memset", b"absent")) is None
    table = struct.unpack_from("<Q", code, 40)[0]
    first = next(offset for kind, offset in struct.iter_unpack("<4xI16xQ32x", code[table:]) if kind == 4)
    assert elf.load("clear", code[: first + 8] + b"\x02" + code[first + 9 :]) is None  # a relative relocation


@on_linux
def test_the_loader_declines_where_executable_memory_is_refused(code, monkeypatch):
    monkeypatch.setattr(elf._libc(), "mprotect", lambda *_: -1)
    assert elf.load("clear", code) is None
