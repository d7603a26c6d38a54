"""PYTHONPATH=tests python -m fuzz --cases 20000"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from fuzz.runner import FAULTS, build, examine, examine_sizes, run

parser = argparse.ArgumentParser(description="Run damaged models, and list each case that ends badly.")
parser.add_argument("--first", type=int, default=0, help="the first case's number, which is its seed")
parser.add_argument("--cases", type=int, default=1000)
parser.add_argument("--vague", action="store_true", help="also list refusals that only quote a NumPy or Python error")
parser.add_argument("--sizes", action="store_true", help="instead, run sound models over sizes in random order")
parser.add_argument("--save", type=Path, help="a folder for the listed cases' damaged models and feeds")
arguments = parser.parse_args()

counts = Counter()
cases = range(arguments.first, arguments.first + arguments.cases)
for case, verdict, detail in run(cases, examine_sizes if arguments.sizes else examine):
    counts[verdict] += 1
    if verdict in FAULTS or (verdict == "vague" and arguments.vague):
        print(case, verdict, ascii(detail[:300]), flush=True)
        if arguments.save and not arguments.sizes:
            data, feeds = build(case)
            arguments.save.mkdir(parents=True, exist_ok=True)
            (arguments.save / f"{case}.onnx").write_bytes(data)
            np.savez(arguments.save / f"{case}.npz", **feeds)
print(", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common()))
raise SystemExit(any(counts[verdict] for verdict in FAULTS))
