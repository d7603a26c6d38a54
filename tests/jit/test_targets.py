"""Which of the named targets a machine, or the environment, chooses."""

import os
import subprocess
import sys

import pytest
from llvmlite import binding

import cvdnn_onnx as dnn
from cvdnn_layers.jit import host
from cvdnn_layers.jit.cpus import ARM, TARGETS, X86, Cpu
from cvdnn_layers.jit.target import chosen

ZEN5 = Cpu(X86, TARGETS["zen5"].needs, family=0x1A)


@pytest.mark.skipif(host.ARCHITECTURE != X86, reason="LLVM does not ask other CPUs")
def test_the_cpu_tells_us_what_it_tells_llvm():
    theirs = binding.get_host_cpu_features()
    assert set(host.cpu().features) == {feature for feature in host.CPUID_BITS if theirs[feature]}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_target_is_the_choice_of_its_own_kind(target):
    assert set(target.needs) <= set(host.CPUID_BITS if target.is_x86 else host.HWCAP_BITS)
    assert Cpu(target.architecture, target.needs, target.family).best_target() == target


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "zen5"),
        ({"CVDNN_CPU": "neon"}, "neon"),
        ({"NUMBA_CPU_NAME": "generic"}, "sse2"),
        ({"NUMBA_CPU_NAME": "znver4"}, "avx512-vnni"),
        ({"NUMBA_ENABLE_AVX": "0"}, "sse4"),
        ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}, "avx2"),
        ({"NUMBA_CPU_NAME": "alderlake", "NUMBA_CPU_FEATURES": "+avx2,+avxvnni,-avx512f"}, "avx2-vnni"),
        ({"NUMBA_CPU_FEATURES": "+avx2,-fma"}, "sse4"),
    ],
)
def test_the_environment_can_choose_another(settings, name):
    assert chosen(ZEN5, settings).name == name


def test_an_unknown_name_is_refused():
    with pytest.raises(dnn.error, match="the CPU is 'z80', but must be one of sse2, "):
        chosen(Cpu(ARM, ()), {"CVDNN_CPU": "z80"})


def test_kernels_that_this_cpu_cannot_run_are_refused():
    script = "import numpy, cvdnn_onnx; cvdnn_onnx.createLayer('Relu', {}).forward(numpy.ones(9999, 'f'))"
    foreign = "neon" if host.ARCHITECTURE == X86 else "sse2"
    run = subprocess.run([sys.executable, "-c", script], env=os.environ | {"CVDNN_CPU": foreign}, capture_output=True)
    assert f"kernels for {foreign}, but this CPU cannot run those" in run.stderr.decode()
