"""Working for another target. A process has one, fixed when it imports the kernels, so that takes a child process."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from cvdnn_layers.base import error
from cvdnn_layers.jit import target
from cvdnn_layers.jit.cpus import TARGETS

Result = TypeVar("Result")
_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from cvdnn_layers.jit import elsewhere; elsewhere.serve()"


def target_names(asked: Sequence[str]) -> list[str]:
    """Each once. None stands for this process's, and "all" for those of its architecture."""
    names = []
    for name in asked or [target.TARGET.name]:
        if name == "all":
            names += [other.name for other in TARGETS.values() if other.architecture == target.TARGET.architecture]
        else:
            names.append(target.named(name).name)
    return list(dict.fromkeys(names))


def on_target(name: str, work: Callable[[], Result]) -> Result:
    """What `work` gives or refuses in a process that compiles for this target. Both must pickle."""
    if name == target.TARGET.name:
        return work()
    child = subprocess.run(
        [sys.executable, "-c", _SCRIPT, *map(str, sys.path)],
        input=pickle.dumps(work),
        stdout=subprocess.PIPE,
        env=os.environ | {target.VARIABLE: name},
    )
    if child.returncode:
        raise error(f"the process that compiles for {name} ended with the status {child.returncode}")
    outcome = pickle.loads(child.stdout)
    if isinstance(outcome, error):
        raise outcome
    return outcome


def serve() -> None:
    answers = sys.stdout.buffer
    sys.stdout = sys.stderr
    try:
        outcome = pickle.load(sys.stdin.buffer)()
    except error as refusal:
        outcome = refusal
    pickle.dump(outcome, answers)
    answers.flush()
