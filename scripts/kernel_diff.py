"""Prove that a change to the back end changes no kernel: lower many layers in two trees, and compare the results.

    git worktree add /tmp/before HEAD
    python scripts/kernel_diff.py /tmp/before --cpu avx512-amx

It compares each step's arguments, cycles, packed weights and LLVM IR. Nothing runs, so any value of CVDNN_CPU will do.
"""

import argparse
import hashlib
import os
import pickle
import re
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from llvmlite import binding as llvm

FIRST_ADDRESS = 1 << 32  # a larger argument is an address, unless it is a double
FIRST_DOUBLE = 1 << 52


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def integers(dtype, *shape):
    return np.random.default_rng(0).integers(0, 3, shape).astype(dtype)


def products():
    """Each layer's type, parameters and inputs."""
    for channels, outputs, size, kernel, stride in [
        *product([3, 64], [5, 64], [7, 56], [1, 3], [1, 2]),
        *[(512, 512, 7, 3, 1), (256, 256, 14, 3, 1), (768, 190, 8, 1, 1), (32, 32, 99, 5, 1), (20000, 8, 2, 1, 1)],
    ]:
        x = 1, channels, size, size
        weights = outputs, channels, kernel, kernel
        params = {"stride": stride, "pad": kernel // 2}
        yield "Convolution", params, floats(*x), floats(*weights), floats(outputs)
        if channels > 3 and kernel < 5:
            zeros = integers("uint8"), integers("int8", outputs)
            yield "ConvInteger", params, integers("uint8", *x), integers("int8", *weights), *zeros
    for channels, outputs, size, stride in [
        (64, 3, 40, 2),
        (128, 64, 17, 2),
        (300, 1, 3, 2),
        (33, 21, 1, 1),
        (5, 5, 6, 32),
    ]:
        weights = floats(channels, outputs, 2 * stride, 2 * stride)
        yield "Deconvolution", {"stride": stride}, floats(2, channels, size, size), weights
    yield "Convolution", {"group": 8, "pad": 1}, floats(1, 8, 20, 20), floats(8, 1, 3, 3)
    for rows, depth, columns in [(1, 700, 201), (197, 384, 384), (13, 101, 35)]:
        yield "MatMul", {}, floats(2, rows, depth), floats(depth, columns)
        yield "Gemm", {"transB": 1}, floats(rows, depth), floats(columns, depth), floats(columns)
        yield "MatMulInteger", {}, integers("uint8", rows, depth), integers("int8", depth, columns), integers("uint8")
    for (op, gates), batch in product([("RNN", 1), ("GRU", 3), ("LSTM", 4)], [1, 7]):
        weights = floats(1, gates * 20, 9), floats(1, gates * 20, 20), floats(1, gates * 40)
        yield op, {"hidden_size": 20}, floats(5, batch, 9), *weights


def passes():
    x = floats(2, 24, 30, 40)
    for op in "Sigmoid", "Softmax", "LogSoftmax", "GlobalAveragePool", "ReduceLogSumExp", "DynamicQuantizeLinear":
        yield op, {}, x
    yield "Add", {}, x, floats(24, 1, 1)
    yield "ArgMax", {"axis": 1}, x
    yield "LayerNormalization", {}, x, floats(40), floats(40)
    yield "InstanceNormalization", {}, x, floats(24), floats(24)
    for op in "MaxPool", "AveragePool":
        yield op, {"kernel_size": (3, 3), "stride": 2, "pad": 1}, x
    yield "Transpose", {"perm": (0, 2, 3, 1)}, x
    yield "DepthToSpace", {"blocksize": 2}, x
    yield "Concat", {"axis": 4}, x[..., None], x[..., None]
    yield "Gather", {"axis": 1}, x, integers("int64", 9)
    yield "GatherElements", {"axis": 1}, x, integers("int32", *x.shape)
    yield "Einsum", {"equation": "bchw,bqc->bhqw"}, x, floats(2, 5, 24)
    yield "RoiAlign", {}, x, floats(3, 4), integers("int64", 3) // 2
    for mode in "constant", "reflect":
        yield "Pad", {"mode": mode}, x, np.array([0, 0, 1, 2] * 2)
    for mode in "nearest", "linear", "cubic":
        yield "Resize", {"mode": mode}, x, None, np.float32([1, 1, 2, 1.5])
        yield (
            "GridSample",
            {"mode": mode, "padding_mode": "reflection"},
            x,
            floats(2, 4 if mode == "cubic" else 30, 9, 2),
        )


def layers():
    from cvdnn_layers.base import OperandFacts, create
    from cvdnn_layers.substitutes import Attention, AttentionForm

    trained = OperandFacts(stored=frozenset([1]), trained_weights=True)
    for op, params, *inputs in (*products(), *passes()):
        layer = create(op, params)
        yield layer.knowing(trained) if op in ("Convolution", "Deconvolution", "MatMul", "Gemm") else layer, inputs
    form = AttentionForm((None, None, None), 0, create("Softmax", {}), zeroes_nan=True)
    for tokens in 16, 1024:
        q = floats(2, tokens, 64)
        yield Attention(form, [(create("Add", {}), (4, 3))]), [q, floats(2, 64, tokens), q, floats(tokens, tokens)]


def describe():
    """For each layer, the numbers and the kernels of its steps. It must run before the back end is imported."""
    import cvdnn_layers.ops  # noqa: F401
    from cvdnn_layers.jit import loader

    named, kernel_for = {}, loader.kernel_for

    def noting(function, variant=None):
        kernel = kernel_for(function, variant)
        named[kernel] = function, variant
        return kernel

    loader.kernel_for = noting

    from cvdnn_layers.base import TensorSpec
    from cvdnn_layers.cpu.backend import CpuBackend
    from cvdnn_layers.lowering import Launch, PlanOptions

    code_of = cache(lambda kernel: loader.llvm_ir(*named[kernel], "kernel"))
    described = {}
    for (layer, inputs), rounding in product(layers(), [False, True]):
        specs = [None if x is None else TensorSpec.of(x) for x in inputs]
        lowering = CpuBackend().lower(layer, specs, layer.infer(*specs), PlanOptions(threads=4, rounding=rounding))
        numbers, code = [lowering.algorithm], []
        for step in lowering.steps:
            if isinstance(step.kernel, Launch):
                kernels, arguments, tasks, cycles, scratch, tables = step.kernel
                words = [word for word in arguments if not FIRST_ADDRESS < word < FIRST_DOUBLE]
                packings = [(packer, sources) for _, sources, packer in step.packings if packer.spec]
                arrays = [*tables, *[packer.pack(*[inputs[i] for i in sources]) for packer, sources in packings]]
                digests = [hashlib.sha1(array.tobytes()).hexdigest()[:8] for array in arrays]
                numbers.append((tasks, f"{cycles:.9g}", scratch, digests, words))
                code += [(named[kernel][0].__name__, code_of(kernel)) for kernel in kernels if kernel]
        described[f"{layer.type} {layer.params} {[x and x.shape for x in specs]} {rounding=}"] = numbers, code
    return described


def in_tree(tree, cpu):
    environment = os.environ | {"PYTHONPATH": str(Path(tree) / "layers"), "CVDNN_CPU": cpu}
    return pickle.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def instructions(code):
    """After LLVM's optimizer, without the values' names, and sorted."""
    llvm.initialize_native_target()
    module = llvm.parse_assembly(code)
    machine = llvm.Target.from_default_triple().create_target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return sorted(re.sub(r"[%!#][\w.]+|^[\w.]+:|\s*;.*", "", str(module), flags=re.MULTILINE).splitlines())


@cache
def difference(before, after):
    if before == after:
        return None
    return "reordered" if instructions(before) == instructions(after) else "CHANGED"


def compare(before, after):
    """Prints the differences, and gives whether none is more than the order of instructions."""
    verdicts = {}
    for case, (numbers, code) in after.items():
        old_numbers, old_code = before[case]
        if numbers != old_numbers:
            verdicts[f"{case}\n  was {old_numbers}\n  is  {numbers}"] = "CHANGED"
        for (name, text), (_, old_text) in zip(code, old_code):
            if verdict := difference(old_text, text):
                verdicts.setdefault(f"{name} ({verdict.lower()})", verdict)
    for subject, verdict in verdicts.items():
        print(verdict, subject)
    print(
        len(after), "lowerings and", len({text for _, code in after.values() for _, text in code}), "kernels compared"
    )
    return "CHANGED" not in verdicts.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", help="the tree to compare this one with")
    parser.add_argument("--cpu", default="avx512-amx")
    options = parser.parse_args()
    if not options.other:
        pickle.dump(describe(), sys.stdout.buffer)
    elif not compare(in_tree(options.other, options.cpu), in_tree(Path(__file__).parents[1], options.cpu)):
        sys.exit(1)
