"""Rewrite the table in docs/ops.md from the registries: python scripts/op_table.py"""

from pathlib import Path

from cvdnn_layers.base import LAYERS
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_onnx.importer.converters import CONVERTERS
from cvdnn_onnx.importer.expansions import OUR_LAYERS

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEADER = "| Op | Layer type | Fuses |\n|---|---|---|\n"
LAYER_TYPES = {
    "Conv": "Convolution",
    "ConvTranspose": "Deconvolution",
    "Scatter": "ScatterElements",
    "Upsample": "Resize",
}
NOT_OPS = {"Convolution", "Deconvolution", "Scale", "CastToFewBits", *OUR_LAYERS}


def ops() -> list[str]:
    return sorted({*CONVERTERS, *LAYERS} - NOT_OPS)


def row(op: str) -> str:
    layer = LAYERS[LAYER_TYPES.get(op, op)]
    fuses = "elementwise" if issubclass(layer, Elementwise) else "head" if layer.takes_epilogue else ""
    return f"| {op} | {layer.type} | {fuses} |\n"


def page() -> str:
    """The page as it should be. The table comes last."""
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(map(row, ops()))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
