"""Running cases in a child process, under caps, so that a crash or a hang is pinned to its case."""

import multiprocessing
import resource
import signal
import traceback
import warnings
from random import Random

import cvdnn_onnx
from cvdnn_layers import compiling
from cvdnn_onnx.limits import setLimits
from fuzz.mutations import damaged
from fuzz.oracle import judge
from fuzz.seeds import Seed
from fuzz.sizes import judge_sizes

MEMORY = 6 << 30  # of address space
SECONDS = 20  # of processor time, for a case and again for each kernel that it compiles
FAULTS = ("fault", "crash")


def build(case):
    random = Random(case)
    model, feeds = Seed(random).grow()
    return damaged(random, model, feeds), feeds


def examine(case):
    return _verdict(case, lambda: judge(*build(case)))


def examine_sizes(case):
    return _verdict(case, lambda: judge_sizes(case))


def _verdict(case, judging):
    setLimits(tensor_bytes=4 << 20, plan_bytes=64 << 20)
    cvdnn_onnx.setNumThreads(1 + case % 3)
    try:
        with warnings.catch_warnings(action="ignore"):
            return judging()
    except Exception as fault:
        place = traceback.extract_tb(fault.__traceback__)[-1]
        return "fault", f"{type(fault).__name__}: {fault} (in {place.name}, line {place.lineno})"


def run(cases, examine=examine):
    """Yields (case, verdict, detail). A child that dies is replaced, and the next one carries on."""
    context, cases = multiprocessing.get_context("spawn"), list(cases)
    while cases:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(examine, cases, writer), daemon=True)
        child.start()
        writer.close()
        try:
            while cases:
                if not reader.poll(20 * SECONDS):  # a deadlock uses no processor time
                    child.kill()
                verdict = reader.recv()
                yield cases.pop(0), *verdict
        except EOFError:
            child.join()
            cause = "ran out of time" if child.exitcode == -signal.SIGPROF else f"exit code {child.exitcode}"
            yield cases.pop(0), "crash", cause
        finally:
            child.kill()
            child.join()


def _serve(examine, cases, writer):
    def restart_clock(*_):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    compiling.observers.append(restart_clock)
    for case in cases:
        restart_clock()
        writer.send(examine(case))
