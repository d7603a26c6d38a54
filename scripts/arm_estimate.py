"""Estimate how near each float32 tile comes to a Neoverse N1's peak, on any machine that has llvm-mca 17 or later.

llvm-mca models the core's pipelines, and takes every load to hit the L1 cache.
"""

import re
import subprocess

from llvmlite import binding as llvm

from cvdnn_layers.jit import target

CPU, TRIPLE, FMAS_PER_CYCLE, ITERATIONS = "neoverse-n1", "aarch64-unknown-linux-gnu", 2, 1000
target.TARGET = target.Target.of(TRIPLE, CPU, "")
target.LANES = target.TARGET.lanes

from cvdnn_layers.cpu.gemm import microkernel  # noqa: E402
from cvdnn_layers.jit import compiler, loader  # noqa: E402


def inner_loop(tile: microkernel.MicroKernel) -> str:
    """The block of the tile's assembly that has the most multiplications."""
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU, opt=3)
    variant = microkernel.MultiplyVariant(tile, packed=True, long=False)
    module = compiler.optimized(loader.llvm_ir(microkernel.multiply, variant, "multiply"), machine)
    blocks = re.findall(r"(?:^\t\w.*\n)+", machine.emit_assembly(module), re.MULTILINE)
    return max(blocks, key=lambda block: block.count("fmla")).partition("\tb\t")[0]  # less the way out


if __name__ == "__main__":
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for axis in microkernel.VectorAxis:
        for tile in microkernel.microkernels(axis, microkernel.Element.FLOAT32):
            command = ["llvm-mca", f"-mtriple={TRIPLE}", f"-mcpu={CPU}", f"-iterations={ITERATIONS}"]
            report = subprocess.check_output(command, input=(code := inner_loop(tile)), text=True)
            cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS
            share = code.count("fmla") / FMAS_PER_CYCLE / cycles
            print(f"{tile.rows} x {tile.pixels}, along {axis.name.lower()}: {cycles:.1f} cycles, {share:.0%} of peak")
