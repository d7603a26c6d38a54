"""The few kinds of CPU that kernels are compiled for. A machine runs the best one that it can, so a cache travels.

Which kernels a plan takes, and their code, may depend on nothing of a machine but its Target.
"""

from collections.abc import Collection
from typing import NamedTuple

X86, ARM = "x86_64", "aarch64"


class Costs(NamedTuple):
    """What the cost model knows of a core. Times are cycles."""

    fmas_per_cycle: float = 2
    dots_per_cycle: float = 1  # vectors of pairs of int16, multiplied and added
    quads_per_cycle: float = 0  # the same for quads of bytes; 0 without an instruction for them
    amx_product: float = 21  # of two registers, with their loads; 16 at best
    rounding: float = 5  # a vector of floats or bytes, to int16
    rescaling: float = 1.5  # a vector of sums in 16 bits, back to floats after each tap
    fma_latency: float = 4
    scalar_load: float = 0.5  # with its broadcast
    vector_load: float = 1.7  # most vectors come from the L2 cache, and have a prefetch
    near_store: float = 4  # a cache line of a block that fits in the L2 cache
    far_store: float = 9  # and of one that does not
    far_bytes_per_cycle: int = 8  # from the last cache or from memory
    spare_adders: int = 0  # vector units that can add while all the multipliers are busy


class Target(NamedTuple):
    name: str
    architecture: str
    model: str  # LLVM's name
    needs: tuple[str, ...]  # features, as LLVM spells them. The last is the one that sets this target apart.
    lanes: int = 4  # floats in a vector
    registers: int = 32  # vector registers
    costs: Costs = Costs()
    family: int = 0  # if it is only for one of AMD's families
    l2_bytes: int = 512 << 10  # what a task may keep there

    @property
    def is_x86(self) -> bool:
        return self.architecture == X86

    @property
    def is_arm(self) -> bool:
        return self.architecture == ARM

    @property
    def features(self) -> str:
        """For LLVM. Unless it is told that VNNI's dot product of int16 is fast, it splits that in two."""
        tuning = ["fast-dpwssd"] if self.is_x86 and self.costs.quads_per_cycle else []
        return ",".join(f"+{feature}" for feature in (*self.needs, *tuning))

    def has(self, feature: str) -> bool:
        return feature in self.needs

    def masks_runs(self, element_bytes: int) -> bool:
        """Whether one instruction loads or stores only some lanes of a vector."""
        return self.has("avx2" if element_bytes >= 4 else "avx512bw")

    def masks_gathers(self, element_bytes: int) -> bool:
        """The same, for gathers and scatters. LLVM uses AVX2's gather only on some CPUs."""
        return element_bytes >= 4 and self.has("avx512f")


class Cpu(NamedTuple):
    """A real machine's, or one that the user describes."""

    architecture: str
    features: Collection[str]
    family: int = 0  # if it is AMD's

    def runs(self, target: Target) -> bool:
        return self.architecture == target.architecture and set(target.needs) <= set(self.features)

    def best_target(self) -> Target:
        fitting = [target for target in TARGETS.values() if self.runs(target) and target.family in (0, self.family)]
        return fitting[-1] if fitting else Target("generic", self.architecture, "", ())


_SSE4 = "sse3", "ssse3", "cx16", "sahf", "popcnt", "sse4.1", "sse4.2"
_AVX2 = *_SSE4, "avx", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "avx2"
_AVX512 = *_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512f"
_VNNI = *_AVX512, "avx512vnni"
_RECENT = *_VNNI, "avxvnni", "gfni", "avx512bf16", "avx512bitalg", "avx512ifma", "avx512vpopcntdq", "avx512vbmi"
_AMX = *_RECENT, "avx512vbmi2", "amx-tile", "amx-bf16", "amx-int8"
_ZEN5 = *_RECENT, "sse4a", "avx512vbmi2"
_DOTPROD = "lse", "fullfp16", "rdm", "rcpc", "dotprod"

# Without VNNI a dot product's addition takes a turn on a unit, which Skylake and Zen 3 can partly spare.
_AVX2_COSTS = Costs(dots_per_cycle=1.4)
_VNNI_COSTS = Costs(dots_per_cycle=2, quads_per_cycle=2)
_ZEN5_COSTS = _VNNI_COSTS._replace(spare_adders=2)
# A Neoverse N1's or Cortex-A76's, by estimate. One load brings four scalars, and a dot is two smlal on a single pipe.
_NEON_COSTS = Costs(dots_per_cycle=0.5, scalar_load=0.25, vector_load=1.3)

# Later ones are better.
TARGETS = {
    target.name: target
    for target in (
        Target("sse2", X86, "x86-64", (), registers=16),
        Target("sse4", X86, "x86-64-v2", _SSE4, registers=16),
        Target("avx2", X86, "x86-64-v3", _AVX2, lanes=8, registers=16, costs=_AVX2_COSTS),
        Target("avx2-vnni", X86, "x86-64-v3", (*_AVX2, "avxvnni"), lanes=8, registers=16, costs=_VNNI_COSTS),
        Target("avx512", X86, "x86-64-v4", _AVX512, lanes=16),
        Target("avx512-vnni", X86, "x86-64-v4", _VNNI, lanes=16, costs=_VNNI_COSTS),
        Target("avx512-amx", X86, "x86-64-v4", _AMX, lanes=16, costs=_VNNI_COSTS),
        Target("zen5", X86, "znver5", _ZEN5, lanes=16, costs=_ZEN5_COSTS, family=0x1A),
        Target("neon", ARM, "generic", (), costs=_NEON_COSTS),
        Target("neon-dotprod", ARM, "neoverse-n1", _DOTPROD, costs=_NEON_COSTS._replace(quads_per_cycle=2)),
    )
}
