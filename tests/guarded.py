"""Running one layer's kernels with every array, scratch included, against a page that may not be touched."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from cvdnn_layers.base import TensorSpec
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.jit import compiler, loader
from cvdnn_layers.jit.records import address
from cvdnn_layers.lowering import NumpyStep, PlanOptions
from models import assert_close

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_PROT_NONE, _PAGE_NOACCESS = 0, 1


def forbid(page):
    where = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*where, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*where, _PROT_NONE) == 0


def guarded(array, at_end):
    """A copy that starts or ends at a guard page. The slack on its other side is NaN."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for start in (0, page + inner):
        forbid(address(memory) + start)
    start = page + (inner - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def launch_guarded(launch, arrays, at_end):
    scratch = guarded(np.full(max(launch.scratch_bytes, 8) // 4, np.nan, np.float32), at_end)
    scratch[:2].view(np.int64)[0] = -1
    with mock.patch.object(compiler, "load", wraps=compiler.load) as through_llvm:
        loader.load(launch.kernels)
    assert sys.platform != "linux" or not through_llvm.called, "a warm start would import Numba for this kernel"
    kernel = _KERNEL(ctypes.c_int64.from_address(launch.kernels[0]).value)
    addresses = np.array([address(array) for array in arrays], np.int64)
    for task in np.random.default_rng(0).permutation(launch.tasks) if at_end else range(launch.tasks):
        kernel(launch.arguments.buffer_info()[0], address(addresses), task, address(scratch))


def run_guarded(layer, *inputs, winograd=True, rounding=False, threads=2):
    """The algorithm's name and the outputs. A stray access ends the process; an unwritten output stays NaN."""
    specs = [None if x is None else TensorSpec.of(x) for x in inputs]
    outputs = layer.infer(*specs)
    lowering = CpuBackend().lower(layer, specs, outputs, PlanOptions(threads, winograd, rounding=rounding))
    runs = []
    for at_end in (False, True):
        blank = [
            np.full(spec.nbytes, 0xFF, np.uint8).view(spec.dtype).reshape(spec.shape)
            for spec in (*outputs, *lowering.temporaries)
        ]
        arrays = [x if x is None else guarded(x, at_end) for x in (*inputs, *blank)]
        for step in lowering.steps:
            launch = step.kernel
            used = [arrays[i] for i in step.operands]
            for position, sources, packer in step.packings:
                packed = packer.pack(*[inputs[i] for i in sources])
                assert not packer.spec or (packed.shape, packed.dtype) == packer.spec[:2]
                used[position] = guarded(packed, at_end)
            launch.function(*used) if isinstance(launch, NumpyStep) else launch_guarded(launch, used, at_end)
        for before, after in zip(inputs, arrays):
            np.testing.assert_array_equal(after, before)
        runs.append([y.copy() for y in arrays[len(inputs) :][: len(outputs)]])
    for in_order, shuffled in zip(*runs):
        np.testing.assert_array_equal(in_order, shuffled)
    return lowering.algorithm, runs[0]


def check(layer, *inputs, winograd=True):
    """Assert that the kernels give what the reference gives in float64, and return the algorithm's name."""
    algorithm, results = run_guarded(layer, *inputs, winograd=winograd)
    data = [i for i, x in enumerate(inputs) if x is not None and i not in layer.value_inputs]
    expected = layer.evaluate(*[x.astype(np.float64) if i in data else x for i, x in enumerate(inputs)])
    for y, truth in zip(results, expected, strict=True):
        assert_close(y, truth, 1e-4 if "winograd" in algorithm else 1e-5)
    return algorithm
