"""Estimate how near each float32 tile comes to a Neoverse N1's peak, on any machine that has llvm-mca 17 or later.

llvm-mca models the core's pipelines, and takes every load to hit the L1 cache.
"""

import os
import re
import subprocess

os.environ["CVDNN_CPU"] = "neon-dotprod"

from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.gemm import microkernel
from cvdnn_layers.jit import compiler, loader
from cvdnn_layers.jit.target import TARGET

ITERATIONS = 1000


def inner_loop(tile: microkernel.MicroKernel) -> str:
    """The block of the tile's assembly that has the most multiplications."""
    machine = compiler.machine_for(TARGET)
    variant = microkernel.MultiplyVariant(tile, packed=True, long=False)
    module = compiler.optimized(loader.llvm_ir(microkernel.multiply, variant, "multiply"), machine)
    blocks = re.findall(r"(?:^\t\w.*\n)+", machine.emit_assembly(module), re.MULTILINE)
    return max(blocks, key=lambda block: block.count("fmla")).partition("\tb\t")[0]  # less the way out


if __name__ == "__main__":
    command = ["llvm-mca", "-mtriple=aarch64-unknown-linux-gnu", f"-mcpu={TARGET.model}", f"-iterations={ITERATIONS}"]
    for tile in microkernel.microkernels(FLOATS):
        code = inner_loop(tile)
        report = subprocess.check_output(command, input=code, text=True)
        cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS
        share = code.count("fmla") / FLOATS.rate / cycles
        print(f"{tile.rows} x {tile.pixels}: {cycles:.1f} cycles, {share:.0%} of peak")
