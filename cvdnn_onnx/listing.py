"""Names, as a refusal lists them."""

from collections.abc import Collection

MAX_LISTED = 12


def listing(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:MAX_LISTED])) or "none"
    return shown + (f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else "")
