"""The arguments that commands share, and the numbers in them as people type them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cvdnn_layers.base import Shape, error
from cvdnn_onnx.net.devices import TARGET_NAMES

_SIZE = "0*[1-9][0-9]{0,11}"

Reader = StrEnum("Reader", ["opencv4", "opencv5"])
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
_SHAPE = "An input's shape: 1,3,6,5 or 1x3x6x5 or x=1,3,6,5. Repeat it for more inputs."
ShapeTexts = Annotated[list[str] | None, typer.Option("--shape", metavar="SHAPE", help=_SHAPE)]
_INPUT = "A .npy, .npz, .pb or image file in place of random data. Repeat it for more inputs."
InputFiles = Annotated[list[str] | None, typer.Option("--input", "-i", metavar="[NAME=]FILE", help=_INPUT)]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Target = Annotated[str, typer.Option(metavar="|".join(TARGET_NAMES), parser=str.lower, help="Where our layers run.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="CPU threads. The default is every core.")]

_on_images = partial(typer.Option, rich_help_panel="Images, as in blobFromImage")
Scale = Annotated[str | None, _on_images(metavar="A,B,C", help="Multiplies pixels of 0 to 255, as in 1/255.")]
Mean = Annotated[str | None, _on_images(metavar="A,B,C", help="Subtracted before scaling; one serves every channel.")]
Size = Annotated[str | None, _on_images(metavar="WxH", help="Resize to this. The default is any declared size.")]
SwapRB = Annotated[bool, _on_images("--swap-rb", help="Feed RGB instead of BGR.")]


def _items(text: str) -> list[str]:
    """The items of 1,2 or 1x2 or [1, 2] or (1, 2,) or 1 2."""
    bare = re.sub(r"\s*/\s*", "/", text.strip().strip("'\"[]() ").removesuffix(","))
    return re.split(r"\s*[,x×*]\s*|\s+", bare, flags=re.IGNORECASE)


def sizes(option: str, text: str, example: str) -> Shape:
    items = _items(text)
    if not all(re.fullmatch(_SIZE, item) for item in items):
        raise error(f"{option} is {text!r}, but must be positive whole numbers, as in {option} {example}")
    return tuple(map(int, items))


def numbers(option: str, text: str, example: str, counts: Sequence[int] = (1,)) -> tuple[float, ...]:
    with suppress(ValueError, ArithmeticError):  # a Fraction refuses NaN, and its float refuses to overflow
        parts = [item.partition("/") for item in _items(text)]
        values = tuple(float(Fraction(top) / Fraction(bottom if slash else 1)) for top, slash, bottom in parts)
        if len(values) in counts:
            return values
    raise error(f"{option} is {text!r}, but must be written as in {option} {example}, with a point for decimals")


def shapes(texts: Sequence[str] | None) -> dict[str | int, Shape]:
    return {key: sizes("--shape", text, "1,3,224,224") for key, text in _by_input(texts).items()}


def ranges(texts: Sequence[str] | None) -> dict[str | int, tuple[range, ...]]:
    """Shapes in which a size may be a range, such as 160..640. It includes both ends."""
    spans = {}
    for key, text in _by_input(texts).items():
        items = _items(re.sub(r"\s*(\.\.\.?|…)\s*", "..", text))
        ends = [re.fullmatch(f"({_SIZE})(?:\\.\\.({_SIZE}))?", item) for item in items]
        spans[key] = tuple(range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in ends)
        if not all(spans[key]):
            raise error(
                f"--shape is {text!r}, but must be positive whole numbers or rising ranges, "
                "as in --shape 1,3,160..640,160..640"
            )
    return spans


def _by_input(texts: Sequence[str] | None) -> dict[str | int, str]:
    """By input name, or else by position among those without a name."""
    keyed: dict[str | int, str] = {}
    for text in texts or ():
        name, _, shape = text.rpartition("=")
        if name.strip() in keyed:
            raise error(f"--shape is given twice for the input {name.strip()!r}")
        position = sum(isinstance(key, int) for key in keyed)
        keyed[name.strip() or position] = shape
    return keyed
