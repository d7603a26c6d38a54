"""Masked loads and stores, and loading machine code: what each CPU does in its own way."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding

from cvdnn_layers.jit import compiler, ir, loader, vectors
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES, TARGET
from guarded import guarded

DTYPES = ["float32", "uint8", "int16", "int64"]


def shift(x: ir.Value, y: ir.Value, start: ir.Value, width: ir.Value, variant):
    """Copy the part of a vector that lies in the row. After y's row comes the whole vector, with 9 for the rest."""
    dtype, mask = variant, vectors.lanes_within(start, width)
    value = vectors.load(tensor(x, dtype) + start, mask, 9)
    vectors.store(tensor(y, dtype) + start, value, ir.Value(mask.raw))  # a mask that only its lanes describe
    vectors.store(tensor(y, dtype) + 3 * LANES, value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_lanes_that_are_on_touch_the_array(dtype):
    loader.load([kernel := loader.kernel_for(shift, dtype)])
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(ctypes.c_int64.from_address(kernel).value)
    for width, at_end in [(width, at_end) for width in (1, LANES - 1, LANES, LANES + 2) for at_end in (False, True)]:
        x = guarded(np.arange(10, 10 + width).astype(dtype), at_end)
        for start in range(-LANES, width + 1):
            y = guarded(np.zeros(4 * LANES, dtype), False)
            run(x.ctypes.data, y.ctypes.data, start, width)
            covered = range(start, start + LANES)
            assert y[: 3 * LANES].tolist() == [x[i] if i in covered and i < width else 0 for i in range(3 * LANES)]
            assert y[3 * LANES :].tolist() == [x[i] if 0 <= i < width else 9 for i in covered]


def spread(x: ir.Value, y: ir.Value, step: ir.Value, count: ir.Value, variant):
    indices, mask = vectors.lanes() * vectors.splat(step), vectors.first_lanes(count)
    vectors.scatter(tensor(y, variant), indices, vectors.gather(tensor(x, variant), indices, mask), mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kernel", "max_branches"), [(shift, 2), (spread, 0)])
def test_no_lane_has_a_branch_of_its_own(kernel, max_branches, dtype):
    module = binding.parse_assembly(loader.llvm_ir(kernel, dtype, "kernel"))
    machine = compiler.machine_for(TARGET)
    names = [line.split()[0] for line in machine.emit_assembly(module).splitlines() if line]
    branches = [name for name in names if name.startswith(("j", "b.", "cb", "tbz", "tbnz")) and name != "jmp"]
    assert len(branches) <= 2 * max_branches  # a condition of two parts may take two


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM loads the code")
def test_a_second_process_needs_no_compiler(tmp_path):
    script = """
import sys, numpy as np
from cvdnn_layers.jit import ir, loader, vectors

def fill(y: ir.Value, count: ir.Value):  # with a call of the C library, and a constant
    ir.intrinsic("memset", ir.INT, y.raw, ir.INT32(1), count.raw)
    vectors.store(ir.Pointer(y, ir.INT32), vectors.lanes(5), vectors.first_lanes(count // 8))

y = np.zeros(8, np.int32)
loader.entry_point(fill)(y.ctypes.data, 28, 0, 0)
assert y.tolist() == [5, 6, 7, *[0x01010101] * 4, 0], y
print("llvmlite.binding" in sys.modules)
"""
    command, environment = [sys.executable, "-c", script], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert [subprocess.check_output(command, env=environment, text=True) for _ in range(2)] == ["True\n", "False\n"]
