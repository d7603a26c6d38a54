"""What a container or a service manager allows this process, on Linux."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def limits(controller: str, v2_files: Sequence[str], v1_files: Sequence[str]) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets them."""
    groups = {PurePosixPath("/")}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    for group in groups:
        for root, names in (ROOT, v2_files), (ROOT / controller, v1_files):
            folder = root.joinpath(*group.parts[1:])
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                yield [int(word) for name in names for word in (folder / name).read_text().split()]
