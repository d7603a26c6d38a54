"""The `run` command: which files make a forward pass, and where its results go."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cvdnn_layers.base import Array, Params, error
from cvdnn_onnx.cli import classes, images
from cvdnn_onnx.cli.files import TENSORS, WRITABLE, InputFile, npz_keys, read_feeds, write_tensors
from cvdnn_onnx.cli.images import Preprocessing
from cvdnn_onnx.cli.terminal import progress, tell
from cvdnn_onnx.graph import prune
from cvdnn_onnx.problems import Lines, lines_of
from cvdnn_onnx.tools.subject import InspectedModel
from cvdnn_onnx.tools.writing import refuse_overwrite

Passes = list[list[InputFile]]  # the files of each forward pass


@dataclass(frozen=True)
class RunChoices:
    output: str | None
    format: str | None
    preprocessing: Preprocessing
    tile: int | None
    overlap: int | None
    top: int | None
    labels: Path | None

    @property
    def tiled(self) -> bool:
        return self.tile is not None or self.overlap is not None


def run_files(inspected: InspectedModel, texts: Sequence[str], asked: RunChoices) -> list[Params]:
    """One record per forward pass. A pass that fails has an "error", and the others still run."""
    files = [InputFile.parse(text, inspected) for text in texts]
    passes = _passes(files, len(inspected.graph.inputs))
    many = len(passes) > 1 or any(file.path.is_dir() for file in files)
    targets: Sequence[Path | None] = [None] * len(passes)
    suffix = None
    if asked.output is not None:
        suffix, targets = _targets(inspected, asked, asked.output, passes, many)
    asked.preprocessing.note_if_idle(any(file.is_image for inputs in passes for file in inputs))
    runner = _Runner(inspected, asked, suffix)
    records: list[Params] = []

    def count_tile(done: int, total: int) -> None:  # as if every pass had as many tiles as this one
        advance(len(records) * total + done, len(passes) * total)

    bar = progress("tiles", 0) if asked.tiled else progress("running", len(passes) if many else None)
    with bar as advance:
        for inputs, target in zip(passes, targets):
            records.append(runner.record(inputs, target, count_tile))
            if not asked.tiled:
                advance()
    return records


class _Runner:
    """What the passes share. `suffix` is the results' format, if they are written."""

    def __init__(self, inspected: InspectedModel, asked: RunChoices, suffix: str | None) -> None:
        graph = inspected.graph
        self.inspected = inspected
        self.asked = asked
        self.suffix = suffix
        self.net = inspected.net()
        self.labels = classes.read_labels(asked.labels) if asked.labels else None
        self.scores = classes.scores_output(graph)
        self.written = _written_outputs(graph.outputs, suffix)
        self.outputs = list(dict.fromkeys([*self.written, self.scores] if asked.top else self.written))
        self.needed = prune(graph, self.outputs).inputs

    def record(self, inputs: Sequence[InputFile], target: Path | None, on_tile: Callable[[int, int], None]) -> Params:
        paths = [str(file.path) for file in inputs]
        try:
            feeds = read_feeds(inputs, self.inspected, replace(self.asked.preprocessing, own_size=self.asked.tiled))
        except error as refusal:  # it names the file
            return {"inputs": paths, "error": str(refusal)}
        try:
            results = self._run(feeds, on_tile)
            record: Params = {"inputs": paths}
            if self.asked.top:
                record["top"] = classes.top_classes(self.scores, results[self.scores], self.asked.top, self.labels)
            if target:
                self._write(target, results, feeds, inputs[0].is_image)
                record["output"] = str(target)
        except error as refusal:
            first, *rest = lines_of(refusal)
            return {"inputs": paths, "error": Lines.joined([f"{', '.join(paths)}: {first}", *rest])}
        record["shapes"] = {name: y.shape for name, y in results.items()}
        record["input_shapes"] = {name: x.shape for name, x in feeds.items()}
        return record

    def _run(self, feeds: dict[str, Array], on_tile: Callable[[int, int], None]) -> dict[str, Array]:
        for name in self.needed:
            if name not in feeds:
                raise error(f"the input {name!r} has no file: add one, as in {name}=FILE")
        asked = self.asked
        if asked.tiled:
            results = self.net.forwardTiled(feeds, asked.tile, asked.overlap, outputs=self.outputs, progress=on_tile)
        else:
            results = self.net.forward(feeds, self.outputs)
        return dict(zip(self.outputs, results))

    def _write(self, target: Path, results: dict[str, Array], feeds: dict[str, Array], from_image: bool) -> None:
        if self.suffix not in images.SUFFIXES:
            write_tensors(target, {name: results[name] for name in self.written})
            return
        name, x = next(iter(feeds.items()))
        fed = x.shape if from_image and x.ndim > 2 else None
        nhwc = images.takes_nhwc(self.inspected, name)
        images.write_image(target, self.asked.preprocessing.image(results[self.written[0]], fed, nhwc))


def _written_outputs(outputs: Sequence[str], suffix: str | None) -> Sequence[str]:
    """Those that a file of this format holds, with a note on what a user would miss there."""
    if suffix is None:
        return ()
    if suffix == ".npz":
        for name, key in npz_keys(outputs).items():
            if key != name:
                tell("note", f"the output {name!r} is stored as {key!r}, since its name would be a path in the file")
        return outputs
    if len(outputs) > 1:
        tell("note", f"only the first output, {outputs[0]!r}, is written: a .npz file would get all")
    return outputs[:1]


def _targets(
    inspected: InspectedModel, asked: RunChoices, place: str, passes: Passes, many: bool
) -> tuple[str, list[Path]]:
    """The results' format, and each pass's file. `place` is a folder if it must be, which is then made."""
    output = Path(place).expanduser()
    suffix = asked.format and f".{asked.format.lower().lstrip('.')}"
    to_folder = many or place.endswith(("/", os.sep)) or output.is_dir() or suffix not in (None, output.suffix.lower())
    if to_folder:
        if output.suffix.lower() in WRITABLE and not output.is_dir() or output.is_file():
            raise error(f"with several inputs, or with --format, -o must name a folder, not {str(output)!r}")
        suffix = suffix or (".npz" if len(inspected.graph.outputs) > 1 else ".npy")
        targets = [output / name for name in _names([inputs[0].path for inputs in passes], suffix)]
    else:
        suffix = output.suffix.lower()
        targets = [output]
    if suffix not in WRITABLE:
        raise error(f"the output's format is {suffix!r}, but must be .npy, .npz or an image's, such as .png")
    read = [*inspected.files(), *(file.path for inputs in passes for file in inputs)]
    refuse_overwrite(targets, [*read, asked.labels] if asked.labels else read)
    if to_folder:
        output.mkdir(parents=True, exist_ok=True)
    return suffix, targets


def _passes(files: Sequence[InputFile], inputs: int) -> Passes:
    """Each file, in a folder too, is a pass of its own, unless the model needs several. Named files serve in all."""
    shared = [file for file in files if file.name and inputs > 1 and not file.path.is_dir()]
    separate = [file for file in files if file not in shared]
    has_folder = any(file.path.is_dir() for file in separate)
    all_archives = all(file.path.suffix.lower() == ".npz" for file in separate)  # each may hold every input
    if not separate or inputs - len(shared) > 1 and not has_folder and not all_archives:
        return [list(files)]
    return [[member, *shared] for file in separate for member in _members(file)]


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
    stems = Counter(path.stem.lower() for path in paths)
    uses = Counter[str]()  # in lower case, since a file system may not tell the cases apart
    for path in paths:
        stem = name = path.stem if stems[path.stem.lower()] == 1 else path.name
        while uses[name.lower()]:
            uses[stem.lower()] += 1
            name = f"{stem}-{uses[stem.lower()]}"
        uses[name.lower()] += 1
        yield name + suffix
