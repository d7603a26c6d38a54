"""Running a model in another engine. That may crash, so this file is also the script of a child process."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

# What to install for each.
PACKAGES = {"opencv": '"cvdnn-onnx[headless]"', "onnxruntime": "onnxruntime", "openvino": "openvino"}
PATIENCE = 300  # seconds
# How Python, C++, the loader and each engine say it.
OUT_OF_MEMORY = re.compile(
    "MemoryError|bad_alloc|out of memory|insufficient memory|memory allocation|(cannot|unable to|failed to) allocate"
    "|failed to map segment",
    re.IGNORECASE,
)
UNINSTALLED = 69  # the child's exit status if the engine cannot be imported
KILLED = -9  # SIGKILL, which is how Linux ends the process that has taken the last of the memory


class Answer(NamedTuple):
    tensors: dict[str, np.ndarray]
    refusal: str = ""  # also a crash or a hang
    engine: str = ""  # its name and version


def run_here(engine: str, path: Path, feeds: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Answer:
    try:
        if engine == "opencv":
            import cv2

            engine = f"OpenCV {cv2.__version__}"
            net = cv2.dnn.readNetFromONNX(str(path))
            for name, x in feeds.items():
                net.setInput(cv2.Mat(x, wrap_channels=False), name)
            results = net.forward(list(outputs))
        elif engine == "onnxruntime":
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime

            if onnxruntime.__name__ != "onnxruntime":
                raise ImportError("cvdnn_onnx is installed in its place")
            engine = f"onnxruntime {onnxruntime.__version__}"
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            options.enable_cpu_mem_arena = False  # the arena grows by doubling
            results = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(outputs, feeds)
        else:
            sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage reports
            import openvino

            engine = f"OpenVINO {openvino.__version__.partition('-')[0]}"
            by_name = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(dict(feeds))
            results = [by_name[name] for name in outputs]
        return Answer({name: y for name, y in zip(outputs, results) if y is not None}, "", engine)
    except (ImportError, MemoryError):
        raise
    except Exception as fault:  # each engine has its own exceptions
        said = " ".join(str(fault).replace(str(path), "the model").split())
        return Answer({}, said or type(fault).__name__, engine)


def run_apart(engine: str, path: Path, feeds: Mapping[str, np.ndarray], outputs: Sequence[str]) -> Answer:
    """The same in a child process, which talks through a file beside the model: engines print what they like."""
    letter = path.with_suffix(".pickle")
    letter.write_bytes(pickle.dumps((engine, path, dict(feeds), list(outputs))))
    try:
        child = subprocess.run([sys.executable, "-P", __file__, letter], capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return Answer({}, f"no answer within {PATIENCE} s")
    said = child.stderr.decode(errors="replace").strip()
    last = said.rpartition("\n")[2].strip()
    if child.returncode == KILLED:
        raise MemoryError("the system killed its process, as it does when memory runs out")
    sign = OUT_OF_MEMORY.search(said)
    if child.returncode and sign:
        raise MemoryError(last if sign[0] in last else sign[0])
    if child.returncode < 0:
        return Answer({}, f"it crashed: {signal.strsignal(-child.returncode)}")
    if child.returncode == UNINSTALLED:
        raise ImportError(last)
    if child.returncode:
        crash = f"it crashed with the exit status {child.returncode}"
        return Answer({}, f"{crash}: {last}" if last else crash)
    with letter.open("rb") as file:
        answer = Answer(*pickle.load(file))
    if OUT_OF_MEMORY.search(answer.refusal):
        raise MemoryError(answer.refusal)
    return answer


if __name__ == "__main__":
    letter = Path(sys.argv[1])
    try:
        answer = run_here(*pickle.loads(letter.read_bytes()))
    except ImportError as fault:
        print(" ".join(str(fault).split()), file=sys.stderr)
        sys.exit(UNINSTALLED)
    with letter.open("wb") as file:
        pickle.dump(tuple(answer), file, 5)  # this protocol writes an array without copying it
