#!/bin/sh
# Python on an emulated AArch64 Linux, with this checkout on its path. `make test-arm` sets it up.
root=$(cd "$(dirname "$0")/.." && pwd)
arm=$root/.venv/arm
export QEMU_CPU="${QEMU_CPU:-neoverse-n1}" QEMU_LD_PREFIX="$arm/qemu/aarch64-conda-linux-gnu/sysroot"
export QEMU_EXECVE="$arm/qemu/bin/qemu-execve-aarch64" # child processes are emulated too
export QEMU_TB_SIZE=1024 # MiB of translated code: LLVM is large
export PYTHONPATH="$root:$root/layers"
exec "$QEMU_EXECVE" "$arm/python/bin/python" "$@"
