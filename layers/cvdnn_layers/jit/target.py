"""The target that this process compiles for: the best that its CPU runs, unless the environment chooses another."""

import os
from collections.abc import Mapping

from cvdnn_layers.base import error
from cvdnn_layers.jit import host
from cvdnn_layers.jit.cpus import TARGETS, Cpu, Target

VARIABLE = "CVDNN_CPU"


def named(name: str) -> Target:
    if name not in TARGETS:
        raise error(f"the CPU is {name!r}, but must be one of {', '.join(TARGETS)}")
    return TARGETS[name]


def _described(cpu: Cpu, settings: Mapping[str, str]) -> Cpu:
    """The CPU as Numba's variables have it. "+avx2" brings all that the target avx2 needs, unless "-fma" follows."""
    model = settings.get("NUMBA_CPU_NAME", "").lower()
    listed = settings.get("NUMBA_CPU_FEATURES", "" if model == "generic" else None)
    features = set(cpu.features)
    if listed is not None:
        words = listed.split(",")
        marked = [target for target in TARGETS.values() if target.needs and f"+{target.needs[-1]}" in words]
        features = {feature for target in marked for feature in target.needs if f"-{feature}" not in words}
    if settings.get("NUMBA_ENABLE_AVX") == "0":
        features.discard("avx")
    families = {target.model: target.family for target in TARGETS.values()}
    return Cpu(cpu.architecture, features, families.get(model, 0) if model else cpu.family)


def chosen(cpu: Cpu, settings: Mapping[str, str]) -> Target:
    return named(settings[VARIABLE]) if settings.get(VARIABLE) else _described(cpu, settings).best_target()


TARGET = chosen(host.cpu(), os.environ)
LANES = TARGET.lanes
RUNS_HERE = host.cpu().runs(TARGET)  # or else the process can only compile
