"""The commands. Each parses its arguments, calls a tool and prints what that returns."""

import os
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import cvdnn_onnx
from cvdnn_layers.base import Array, error
from cvdnn_onnx import tools
from cvdnn_onnx.cli import building, drawing, images, options, reports, running
from cvdnn_onnx.cli import demo as showcase
from cvdnn_onnx.cli.building import Constants, Cpus
from cvdnn_onnx.cli.files import InputFile, read_feeds
from cvdnn_onnx.cli.images import Preprocessing, write_image
from cvdnn_onnx.cli.options import InputFiles, Json, Mean, Model, Scale, ShapeTexts, Size, SwapRB, Target, Threads
from cvdnn_onnx.cli.terminal import Line, escaped, observing, progress, say, say_json, tell
from cvdnn_onnx.net.names import ONNX_OPS
from cvdnn_onnx.opencv import import_cv2
from cvdnn_onnx.problems import Lines, lines_of
from cvdnn_onnx.tools import profiling, warming
from cvdnn_onnx.tools.comparing import ENGINES
from cvdnn_onnx.tools.describing import LayerRecord, describe, halos, summarize
from cvdnn_onnx.tools.subject import InspectedModel, count
from cvdnn_onnx.tools.writing import refuse_overwrite

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Everything = Annotated[bool, typer.Option("--all", help="List every layer of a large model.")]
_output = partial(typer.Option, "--output", "-o", metavar="OUT")


def _version(asked: bool) -> None:
    if asked:
        say([f"cvdnn-onnx {cvdnn_onnx.__version__}"])
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")]


def _report(as_json: bool, report: object, lines: Iterable[Line], notes: Sequence[str] = (), ok: bool = True) -> None:
    tell("note", *notes)
    if as_json:
        say_json(report)
    else:
        say(lines)
    if not ok:
        raise typer.Exit(1)


def _input_files(inspected: InspectedModel, texts: Sequence[str] | None) -> list[InputFile]:
    return [InputFile.parse(text, inspected) for text in texts or ()]


def _given(inspected: InspectedModel, files: Sequence[InputFile], preprocessing: Preprocessing) -> dict[str, Array]:
    preprocessing.note_if_idle(any(file.is_image for file in files))
    return read_feeds(files, inspected, preprocessing)


@app.callback(epilog="Example: cvdnn-onnx compare model.onnx --against opencv")
def root(version: Version = False) -> None:
    """Inspect, run, compare and mend ONNX models. The exit status is 1 for a finding and 2 for an error."""


@app.command(epilog="Example: cvdnn-onnx dump model.onnx --type Deconvolution --shape 1,3,224,224")
def dump(
    model: Model,
    shape: ShapeTexts = None,
    layer: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this layer; * is a wildcard.")] = None,
    types: Annotated[list[str] | None, typer.Option("--type", metavar="TYPE", help="Only layers of this type.")] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Only inputs, outputs, types, weights and FLOPs.")] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Run it once, and say which algorithm each layer gets.")] = False,
    target: Target = "cpu",
    as_json: Json = False,
) -> None:
    """Print each layer's parameters, blobs and shapes."""
    if summary and (layer or types or plan):
        raise error("--summary lists no layers, so it takes no --layer, --type or --plan")
    inspected = InspectedModel(model, options.shapes(shape), target)
    tell("warning", *inspected.warnings)
    layers = describe(inspected)
    facts = summarize(inspected)
    notes = inspected.notes
    if summary:
        report = {"layers": [], "axes": [], "summary": facts}
        return _report(as_json, report, reports.summary(str(model), facts, layers), notes)
    if plan:
        notes += _add_plan(inspected, layers)
    shown = _filtered(layers, layer or [], types or [])
    if types and not shown:
        notes.append(f"no layer has the type {' or '.join(types)}")
    axes = halos(inspected)
    lines = reports.dump(str(model), inspected, layers, shown, axes)
    return _report(as_json, {"layers": shown, "axes": axes, "summary": facts}, lines, notes)


def _add_plan(inspected: InspectedModel, layers: Sequence[LayerRecord]) -> list[str]:
    """Give each layer its algorithm. The notes tell of steps that stand for no layer."""
    with progress("planning"):
        report = profiling.profile(inspected, inspected.feeds(), runs=1)
    algorithms = profiling.algorithms(inspected, report)
    unplanned = "no step: it is folded, a view or unused", ""
    for layer in layers:
        layer["algorithm"], layer["reason"] = algorithms.get(layer["name"], unplanned)
    added = [step.type for step in report.layers if step.added]
    kinds = ", ".join(dict.fromkeys(added))
    return [f"the plan adds {count(len(added), 'step')} of its own ({kinds}), which `profile` lists"] if added else []


def _filtered(layers: Sequence[LayerRecord], patterns: list[str], types: list[str]) -> list[LayerRecord]:
    wanted = {kind.lower() for kind in types}

    def has_name(layer: LayerRecord) -> bool:
        names = layer["name"], *layer["outputs"]
        return not patterns or any(pattern in names or fnmatchcase(layer["name"], pattern) for pattern in patterns)

    def has_type(layer: LayerRecord) -> bool:
        return not types or not wanted.isdisjoint([layer["type"].lower(), ONNX_OPS.get(layer["type"], "").lower()])

    shown = [layer for layer in layers if has_name(layer) and has_type(layer)]
    if patterns and not shown:
        raise error(f"no layer matches {', '.join(map(repr, patterns + types))}; * is a wildcard, as in '*up*'")
    return shown


@app.command(epilog="Example: cvdnn-onnx check model.onnx")
def check(model: Model, shape: ShapeTexts = None, as_json: Json = False) -> None:
    """List the nodes that cannot run, and those that engines read differently."""
    report = tools.check(model, options.shapes(shape))
    _report(as_json, report, reports.check(shlex.quote(str(model)), report), report.notes, report.ok)


@app.command(epilog="Example: cvdnn-onnx compare model.onnx --against opencv --plot difference.png")
def compare(
    model: Model,
    against: Annotated[
        str,
        typer.Option(
            metavar="ENGINE|MODEL",
            help="opencv, onnxruntime or openvino; float32, which is ours on the default target; "
            "or the float model that this one was quantized from.",
        ),
    ] = "opencv",
    shape: ShapeTexts = None,
    inputs: InputFiles = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For the random input.")] = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="SHARE", help="Of a tensor's largest value. The default is 1e-3; 16 bits: 1e-2."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw ours, theirs and the difference.")] = None,
    scale: Scale = None,
    mean: Mean = None,
    size: Size = None,
    swap_rb: SwapRB = False,
    target: Target = "cpu",
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Run another engine too, and name the first layer that differs. Or tell what quantizing cost."""
    shapes = options.shapes(shape)
    preprocessing = Preprocessing.parse(scale, mean, size, swap_rb)
    is_engine = against.lower() in ENGINES
    other = against.lower() if is_engine else against
    given = _compared_inputs(InspectedModel(model, shapes), inputs, preprocessing, plot) if inputs or plot else {}
    if plot and not is_engine and os.path.exists(os.path.expanduser(other)):
        refuse_overwrite([plot], InspectedModel(other).files())
    with progress(f"comparing with {escaped(other)}"):
        report = tools.compare(model, other, given, shapes, seed, tolerance, target)
    lines = reports.compare(report, everything) if is_engine else reports.losses(str(model), report, everything)
    _report(as_json, report, lines, report.notes)
    if plot:
        write_image(plot, drawing.plot(report))
        tell("note", f"wrote {plot}")
    raise typer.Exit(0 if report.ok else 1)


def _compared_inputs(
    inspected: InspectedModel, texts: Sequence[str] | None, preprocessing: Preprocessing, plot: Path | None
) -> dict[str, Array]:
    """A plot that could not be written is refused first, since comparing takes a while."""
    files = _input_files(inspected, texts)
    if plot:
        import_cv2("--plot")
        refuse_overwrite([plot], [*inspected.files(), *(file.path for file in files)])
        if plot.suffix.lower() not in images.SUFFIXES:
            raise error(f"--plot is {str(plot)!r}, but must name an image, such as difference.png")
    return _given(inspected, files, preprocessing)


@app.command(epilog="Example: cvdnn-onnx fix model.onnx -o fixed.onnx --for opencv4")
def fix(
    model: Model,
    output: Annotated[Path, _output(help="The model to write.")],
    reader: Annotated[
        options.Reader, typer.Option("--for", case_sensitive=False, help="The oldest OpenCV that must read it right.")
    ] = options.Reader.opencv5,
    shape: ShapeTexts = None,
    as_json: Json = False,
) -> None:
    """Write an equivalent model that OpenCV, onnxruntime and OpenVINO all read right."""
    with progress("rewriting and verifying"):
        report = tools.fix(model, output, reader == "opencv4", options.shapes(shape))
    _report(as_json, report, reports.fix(str(output), report), report.notes)


@app.command(epilog="Example: cvdnn-onnx profile model.onnx --shape 1,3,640,640 --threads 2")
def profile(
    model: Model,
    shape: ShapeTexts = None,
    inputs: InputFiles = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="How many passes to time.")] = 10,
    scale: Scale = None,
    mean: Mean = None,
    size: Size = None,
    swap_rb: SwapRB = False,
    threads: Threads = None,
    target: Target = "cpu",
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Time each layer, and show its algorithm and what was fused into it."""
    cvdnn_onnx.setNumThreads(threads or cvdnn_onnx.getNumThreads())
    inspected = InspectedModel(model, options.shapes(shape), target)
    given = _given(inspected, _input_files(inspected, inputs), Preprocessing.parse(scale, mean, size, swap_rb))
    with progress("profiling"):
        report = profiling.profile(inspected, inspected.feeds(given), runs)
    _report(as_json, report, reports.profile(report, everything), inspected.notes)


@app.command(epilog="Example: cvdnn-onnx run model.onnx photo.jpg -o result.png --scale 1/255 --swap-rb")
def run(
    model: Model,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help=".npy, .npz, .pb or image files, folders, or NAME=FILE.")
    ],
    output: Annotated[str | None, _output(help="A .npy, .npz or image file; a folder for many inputs.")] = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Print a classifier's N best classes.")] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="The classes' names, one on each line.")] = None,
    suffix: Annotated[
        str | None, typer.Option("--format", metavar="npy|npz|png|...", help="Of the files in a folder of results.")
    ] = None,
    shape: ShapeTexts = None,
    scale: Scale = None,
    mean: Mean = None,
    size: Size = None,
    swap_rb: SwapRB = False,
    tile: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run in exact tiles of N pixels.")] = None,
    overlap: Annotated[int | None, typer.Option(min=0, metavar="N", help="Blend tiles that overlap by N.")] = None,
    threads: Threads = None,
    target: Target = "cpu",
    as_json: Json = False,
) -> None:
    """Run a model on tensors or images."""
    if output is None and not top:
        raise error("say where the result goes with -o OUT, or print a classifier's answer with --top 5")
    if labels and not top:
        raise error("--labels needs --top, as in --top 5")
    if suffix and output is None:
        raise error("--format needs -o")
    cvdnn_onnx.setNumThreads(threads or cvdnn_onnx.getNumThreads())
    inspected = InspectedModel(model, options.shapes(shape), target)
    inspected.require_runnable(at_these_shapes=False)
    tell("warning", *inspected.warnings)
    preprocessing = Preprocessing.parse(scale, mean, size, swap_rb)
    asked = running.RunChoices(output, suffix, preprocessing, tile, overlap, top, labels and labels.expanduser())
    records = running.run_files(inspected, inputs, asked)
    lines = [line for record in records if "error" not in record for line in reports.run(record)]
    _report(as_json, {"results": records}, lines)
    failures = [error(record["error"]) for record in records if "error" in record]
    if failures:
        tally = [f"{len(failures)} of {len(records)} inputs failed"] if len(records) > 1 else []
        raise error(Lines.joined([line for failure in failures for line in lines_of(failure)] + tally))


@app.command(epilog="Example: cvdnn-onnx warmup model.onnx --shape 1,3,160..640,160..640")
def warmup(
    model: Annotated[Path | None, typer.Argument(metavar="[MODEL]", help="Without one, some typical layers.")] = None,
    shape: ShapeTexts = None,
    inputs: InputFiles = None,
    target: Target = "cpu",
    cpus: Cpus = None,
    as_json: Json = False,
) -> None:
    """Compile a model's kernels into the disk cache, so that its first run is fast. --shape takes ranges."""
    from cvdnn_layers.jit.elsewhere import on_target, target_names  # it may have to compile

    if (shape or inputs) and not model:
        raise error("--shape and --input need a MODEL")
    names = target_names(cpus or ())
    compiled: list[str] = []
    for name in names:
        kernels, notes = on_target(name, partial(_warm_up, model, shape, inputs, target, f"warming up for {name}"))
        compiled += kernels
    done = f"compiled {count(len(compiled), 'kernel')}" if compiled else "every kernel was already compiled"
    verdict = f"The cache is warm for {', '.join(names)}: {done}"
    _report(as_json, {"compiled": compiled, "cpus": names}, [(verdict, "good")], notes)


def _warm_up(
    model: Path | None, shape: list[str] | None, inputs: list[str] | None, target: str, activity: str
) -> tuple[list[str], list[str]]:
    """The kernels that were compiled, and notes."""
    spans = options.ranges(shape)
    compiled: list[str] = []
    with observing(compiled.append):
        if not model:
            with progress(activity, len(warming.TYPICAL)) as advance:
                warming.warm_typical(target, advance)
            return compiled, []
        inspected = InspectedModel(model, {key: [axis[-1] for axis in axes] for key, axes in spans.items()}, target)
        given = _given(inspected, _input_files(inspected, inputs), Preprocessing())
        ranges = {inspected.input_name(key, spans): axes for key, axes in spans.items()}
        ranged = any(len(axis) > 1 for axes in spans.values() for axis in axes)
        with progress(activity, warming.SAMPLES if ranged else None) as advance:
            return compiled, warming.warm(inspected, ranges, given, advance)


@app.command("compile", epilog="Example: cvdnn-onnx compile model.onnx -o build --name model --shape 1,3,224,224")
def compile_(
    model: Model,
    output: Annotated[Path, _output(metavar="DIR", help="The folder to write into.", show_default=False)],
    name: Annotated[str, typer.Option(help="What the files' and the functions' names start with.")] = "model",
    shape: ShapeTexts = None,
    constant: Constants = None,
    target: Target = "cpu",
    cpus: Cpus = None,
    as_json: Json = False,
) -> None:
    """Write a model as a C library, for fixed sizes. It needs neither Python nor anything of ours to run."""
    from cvdnn_onnx.tools.libraries import compile_library  # it imports LLVM

    inspected = InspectedModel(model, options.shapes(shape), target)
    with progress("compiling"):
        library = compile_library(inspected, output, name, cpus or (), building.constants(constant))
    _report(as_json, building.library_report(library), building.library_lines(library), inspected.notes)


@app.command(epilog="Example: cvdnn-onnx demo")
def demo(
    output: Annotated[Path, _output(help="The picture to write.")] = Path("cvdnn-demo.png"), target: Target = "cpu"
) -> None:
    """Run and dump a model that trips importers, then upscale a picture."""
    refuse_overwrite([output], [showcase.KERAS_CASE, showcase.UPSCALER, showcase.PICTURE])
    inspected = InspectedModel(showcase.KERAS_CASE, target=target)
    feeds = inspected.feeds()
    with progress("running the Keras case"):
        y = inspected.net().forward(feeds)
    say([("1. An old Keras export asks for 83x83, where OpenCV once computed 82x82.", "bold"), ""])
    say(line for layer in describe(inspected) if "pads" in layer for line in reports.layer_lines(layer))
    say(["", (f"The model turns {feeds['x'].shape} into {y.shape}.", "good"), ""])
    try:
        import_cv2("the second half, which upscales a picture,")
    except error as missing:
        return tell("note", str(missing))
    kilobytes = showcase.UPSCALER.stat().st_size // 1000
    say([(f"2. A model of {kilobytes} KB that ends in a deconvolution upscales a picture.", "bold")])
    with progress("upscaling"):
        scores, picture = showcase.upscale(InspectedModel(showcase.UPSCALER, target=target).net())
    write_image(output, picture)
    verdict = f"PSNR {scores['deconvolution']:.2f} dB, against {scores['bicubic']:.2f} dB for bicubic. Wrote {output}"
    return say(["", (verdict, "good")])
