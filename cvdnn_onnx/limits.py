"""Ceilings on what a model may ask for, checked before anything is allocated."""

from dataclasses import asdict, dataclass
from numbers import Real

from cvdnn_layers.base import error
from cvdnn_onnx.memory import available_bytes

MAX_NESTING = 100  # the importer recurses once per level, and must stay within Python's own limit
TRY_TILES = ". A large input can run in tiles: use forwardTiled, or run --tile"


@dataclass
class Limits:
    tensor_bytes: int
    plan_bytes: int
    nesting: int = 64
    trips: int = 250_000  # of one run of one Loop


def default_limits() -> Limits:
    """A plan leaves a quarter of the memory for the weights, the inputs and the interpreter."""
    memory = available_bytes()
    return Limits(tensor_bytes=min(16 << 30, memory // 2), plan_bytes=min(32 << 30, memory * 3 // 4))


LIMITS = default_limits()


def beyond_plan_limit(nbytes: int) -> str:
    """The end of a refusal."""
    return f"{nbytes:,} bytes, but the limit is {LIMITS.plan_bytes:,} (see setLimits)"


def getLimits() -> dict[str, int]:
    """The current limits, in the form that `setLimits(**limits)` takes."""
    return asdict(LIMITS)


def setLimits(**limits: float) -> None:
    """Change some of `tensor_bytes`, `plan_bytes`, `nesting` and `trips`, for this process from now on."""
    for name, value in limits.items():
        if name not in getLimits():
            raise error(f"there is no limit {name!r}; the limits are {', '.join(getLimits())}")
        maximum = MAX_NESTING if name == "nesting" else 2**62
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not 1 <= value <= maximum or value % 1:
            raise error(f"the limit {name} must be a whole number from 1 to {maximum:,}, but is {value!r}")
    for name, value in limits.items():
        setattr(LIMITS, name, int(value))
