"""Finding the examples' models."""

from pathlib import Path


def locate(name: str) -> Path:
    """A file on disk or else, given as OWNER/REPOSITORY/PATH, on the Hugging Face hub."""
    if (path := Path(name).expanduser()).exists():
        return path
    if path.is_absolute() or len(path.parts) < 3:
        raise SystemExit(f"{name} is neither a file nor a hub name of the form OWNER/REPOSITORY/PATH")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("/".join(path.parts[:2]), "/".join(path.parts[2:])))
