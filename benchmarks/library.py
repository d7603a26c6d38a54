"""Models as C libraries: size, memory, time to the first result and time per pass, beside `forward` and onnxruntime.

    python benchmarks/library.py models/*.onnx

Each model's inputs are in the .npz beside it. Every figure is the best of several fresh processes, on Linux. A first
result is timed from the start of the process, and memory is its peak.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROUNDS = 5
SECONDS = 1.0  # of passes, in each round

# Both programs take the inputs' file and the threads. They print a line at the first result, and then their figures.
C_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    void *inputs[model_INPUTS + 1], *outputs[model_OUTPUTS];
    FILE *file = fopen(arguments[1], "rb");
    for (int i = 0; i < model_INPUTS; i++)
        if (fread(inputs[i] = malloc(model_inputs[i].bytes), model_inputs[i].bytes, 1, file) != 1) return 1;
    for (int i = 0; i < model_OUTPUTS; i++) outputs[i] = malloc(model_outputs[i].bytes);
    model_context *context = model_create(atoi(arguments[2]));
    if (!context || model_run(context, (const void *const *)inputs, outputs)) return 1;
    puts("first");
    fflush(stdout);
    double best = 1e9, end = now() + SECONDS, start;
    while ((start = now()) < end) {
        model_run(context, (const void *const *)inputs, outputs);
        double seconds = now() - start;
        if (seconds < best) best = seconds;
    }
    printf("%g\n", best);
    file = fopen("/proc/self/status", "r");
    for (int c; (c = getc(file)) != EOF;) putchar(c);
}
"""
PYTHON_PROGRAM = """
import sys, time, numpy
feeds, threads = dict(numpy.load(sys.argv[1])), int(sys.argv[2])
{load}
run()
print("first", flush=True)
best, end = 1e9, time.perf_counter() + {seconds}
while (start := time.perf_counter()) < end:
    run()
    best = min(best, time.perf_counter() - start)
print(best)
print(open("/proc/self/status").read())
"""
LOADS = {
    "forward": """
import cvdnn_onnx
cvdnn_onnx.setNumThreads(threads)
net = cvdnn_onnx.readNetFromONNX(sys.argv[3])
names = net.getUnconnectedOutLayersNames()
run = lambda: net.forward(feeds, names)""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(sys.argv[3], options)
run = lambda: session.run(None, feeds)""",
}


class Figures(NamedTuple):
    first_ms: float
    pass_ms: float
    peak_mib: float


def measured(command: list[object]) -> Figures:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        first = time.perf_counter() - start
        best = float(process.stdout.readline())
        peak = int(process.stdout.read().partition("VmHWM:")[2].split()[0])
    return Figures(first * 1e3, best * 1e3, peak / 1024)


def built(model: Path, folder: Path) -> bool:
    """Leaves `app`, and its inputs' bytes, in the folder."""
    feeds = np.load(model.with_suffix(".npz"))
    shapes = [f"--shape={name}={','.join(map(str, x.shape))}" for name, x in feeds.items() if x.ndim]
    command = [sys.executable, "-m", "cvdnn_onnx", "compile", model, "-o", folder, "--name", "model", "--json", *shapes]
    outcome = subprocess.run(command, capture_output=True, text=True)
    if outcome.returncode:
        return False
    inputs = json.loads(outcome.stdout)["inputs"]
    (folder / "inputs").write_bytes(b"".join(feeds[x["name"]].astype(x["type"]).tobytes() for x in inputs))
    (folder / "app.c").write_text(C_PROGRAM)
    command = ["cc", "-O2", f"-DSECONDS={SECONDS}", "app.c", "model.c", "model.o", "-pthread", "-lm", "-o", "app"]
    subprocess.run(command, cwd=folder, check=True)
    return True


def row(model: Path, threads: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not built(model, folder):
            return f"| {model.stem} | refused | | | |"
        commands = [[folder / "app", folder / "inputs", threads]]
        for load in LOADS.values():
            program = PYTHON_PROGRAM.format(load=load, seconds=SECONDS)
            commands.append([sys.executable, "-c", program, model.with_suffix(".npz"), threads, model])
        best = np.min([[measured(command) for command in commands] for _ in range(rounds)], axis=0)
        sizes = [file.stat().st_size / 1e6 for file in (folder / "app", model)]
    first, passes, peaks = best.T
    columns = (sizes, ".1f"), (first, ".0f"), (passes, ".2f"), (peaks, ".0f")
    cells = [" / ".join(format(x, spec) for x in column) for column, spec in columns]
    return f"| {model.stem} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    print("Three figures in a cell are the library's, `forward`'s and onnxruntime's.\n")
    print("| Model | Program / ONNX file, MB | First result, ms | A pass, ms | Peak memory, MiB |")
    print("|---|--:|--:|--:|--:|")
    for path in options.models:
        print(row(path, options.threads, options.rounds), flush=True)
