"""The `run` command: which files make a forward pass, and where its results go."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cvdnn_layers.base import Params, error
from cvdnn_onnx.cli import images
from cvdnn_onnx.cli.files import TENSORS, WRITABLE, InputFile, read_feeds, write_tensors
from cvdnn_onnx.cli.images import Preprocessing
from cvdnn_onnx.cli.terminal import progress, tell
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.tools.editing import refuse_overwrite
from cvdnn_onnx.tools.subject import InspectedModel, spell

Passes = list[list[InputFile]]  # the files of each forward pass


def run_files(
    inspected: InspectedModel,
    texts: Sequence[str],
    place: str,
    suffix: str | None,
    preprocessing: Preprocessing,
    tile: int | None,
    overlap: int | None,
) -> list[Params]:
    """One record per forward pass. A pass that fails has an "error", and the others still run."""
    files = [InputFile.parse(text, inspected) for text in texts]
    passes = _passes(files, len(inspected.graph.inputs))
    many = len(passes) > 1 or any(file.path.is_dir() for file in files)
    suffix, targets = _targets(place, suffix, passes, many, ".npz" if len(inspected.graph.outputs) > 1 else ".npy")
    names = list(inspected.graph.outputs[: None if suffix == ".npz" else 1])
    if len(names) < len(inspected.graph.outputs):
        tell("note", f"only the first output, {names[0]!r}, is written: a .npz file would get all")
    if preprocessing != Preprocessing() and not any(file.is_image for inputs in passes for file in inputs):
        tell("note", "--scale, --mean, --size and --swap-rb act on input images only, and there is none")

    net = inspected.net()
    records, needed = list[Params](), prune(inspected.graph, names).inputs
    tiled = (tile, overlap) != (None, None)

    def count(done: int, total: int) -> None:  # as if every pass had as many tiles as this one
        advance(len(records) * total + done, len(passes) * total)

    with progress("tiles" if tiled else "running", 0 if tiled else len(passes) if many else None) as advance:
        for inputs, target in zip(passes, targets):
            record: Params = {"inputs": [str(file.path) for file in inputs]}
            try:
                feeds = read_feeds(inputs, inspected, replace(preprocessing, own_size=tiled))
                if unfed := [name for name in inspected.graph.inputs if name not in feeds and name in needed]:
                    raise error(f"the input {unfed[0]!r} has no file: add one, as in {unfed[0]}=FILE")
                if tiled:
                    results = dict(zip(names, net.forwardTiled(feeds, tile, overlap, outputs=names, progress=count)))
                else:
                    results = dict(zip(names, net.forward(feeds, names)))
                if suffix in images.SUFFIXES:
                    name, x = next(iter(feeds.items()))
                    fed = x.shape if inputs[0].is_image and x.ndim > 2 else None
                    picture = preprocessing.image(results[names[0]], fed, images.takes_nhwc(inspected, name))
                    images.write_image(target, picture)
                else:
                    write_tensors(target, results)
                record |= {"output": str(target), "shapes": {name: y.shape for name, y in results.items()}}
                record["input_shapes"] = {name: x.shape for name, x in feeds.items()}
            except error as refusal:
                named = str(refusal).startswith("cannot use")
                record["error"] = str(refusal) if named else f"{', '.join(record['inputs'])}: {refusal}"
            records.append(record)
            if not tiled:
                advance()
    return records


def _targets(place: str, suffix: str | None, passes: Passes, many: bool, usual: str) -> tuple[str, list[Path]]:
    """The results' format, and each pass's file. `place` is a folder if it must be, which is then made."""
    output, suffix = Path(place).expanduser(), suffix and f".{suffix.lower().lstrip('.')}"
    to_folder = many or place.endswith(("/", os.sep)) or output.is_dir() or suffix not in (None, output.suffix.lower())
    if to_folder:
        if output.suffix.lower() in WRITABLE and not output.is_dir() or output.is_file():
            raise error(f"with several inputs, or with --format, -o must name a folder, not {str(output)!r}")
        suffix = suffix or usual
        targets = [output / name for name in _names([inputs[0].path for inputs in passes], suffix)]
    else:
        suffix, targets = output.suffix.lower(), [output]
    if suffix not in WRITABLE:
        raise error(f"the output's format is {suffix!r}, but must be .npy, .npz or an image's, such as .png")
    read = {file.path.resolve() for inputs in passes for file in inputs}
    for target in targets:
        refuse_overwrite(target, read & {target.resolve()})
    if to_folder:
        output.mkdir(parents=True, exist_ok=True)
    return suffix, targets


def _passes(files: Sequence[InputFile], inputs: int) -> Passes:
    """Each file, in a folder too, is a pass of its own, unless the model needs several. Named files serve in all."""
    shared = [file for file in files if file.name and inputs > 1 and not file.path.is_dir()]
    own = [file for file in files if file not in shared]
    folders = any(file.path.is_dir() for file in own)
    if not own or inputs - len(shared) > 1 and not folders and any(f.path.suffix.lower() != ".npz" for f in own):
        return [list(files)]
    return [[member, *shared] for file in own for member in _members(file)]


def _members(file: InputFile) -> list[InputFile]:
    if not file.path.is_dir():
        return [file]
    listed = sorted(path for path in file.path.iterdir() if not path.name.startswith("."))
    usable = [path for path in listed if path.suffix.lower() in TENSORS + images.SUFFIXES and not path.is_dir()]
    if not usable:
        raise error(f"the folder {str(file.path)!r} holds no .npy, .npz, .pb or image file")
    if others := sorted({*listed} - {*usable}):
        tell("note", f"passing over {len(others)} that are neither tensors nor images, such as {others[0].name!r}")
    return [file._replace(path=path) for path in usable]


def _names(paths: Sequence[Path], suffix: str) -> Iterator[str]:
    """Inputs that share a stem keep their extension, and those that share a whole name are numbered."""
    stems, seen = Counter(path.stem.lower() for path in paths), Counter[str]()
    for path in paths:
        stem = path.stem if stems[path.stem.lower()] == 1 else path.name
        seen[stem.lower()] += 1
        yield stem + (f"-{count}" if (count := seen[stem.lower()]) > 1 else "") + suffix


def summary(record: Params) -> str:
    before, after = (", ".join(map(spell, record[key].values())) for key in ("input_shapes", "shapes"))
    return f"{', '.join(record['inputs'])} ({before}) -> {record['output']} ({after})"
