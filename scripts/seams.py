"""Draw docs/images/seams.png: a guessed overlap beside forwardTiled. Needs OpenCV.

    python scripts/seams.py

The model has a U-Net's shape, with fixed weights: it blurs a picture on the way down and up, and pushes each pixel
away from that blur, which raises the local contrast.
"""

from pathlib import Path

import cv2
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import cvdnn_onnx as dnn
from cvdnn_onnx.cli.demo import PICTURE
from cvdnn_onnx.cli.drawing import side_by_side

TARGET = Path(__file__).parent.parent / "docs" / "images" / "seams.png"
LEVELS = 5
SIZE = 384
TILE = 96
GUESS = 32  # the home-made tiler's overlap


def local_contrast() -> dnn.Net:
    taps = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64
    stored = {"Conv": np.tile(taps, (3, 1, 1, 1)), "ConvTranspose": np.tile(4 * taps, (3, 1, 1, 1))}
    halving = {"group": 3, "strides": [2, 2], "pads": [1] * 4}
    ops = ["Conv"] * LEVELS + ["ConvTranspose"] * LEVELS
    nodes = [helper.make_node(op, [f"x{i}", op], [f"x{i + 1}"], **halving) for i, op in enumerate(ops)]
    nodes += [
        helper.make_node("Sub", ["x0", f"x{len(ops)}"], ["detail"]),
        helper.make_node("Add", ["x0", "detail"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x0", "y"))
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in stored.items()]
    return dnn.readNetFromONNX(
        helper.make_model(helper.make_graph(nodes, "contrast", [x], [y], weights)).SerializeToString()
    )


def guessed(net: dnn.Net, x: np.ndarray) -> np.ndarray:
    """The usual home-made tiler."""
    y = np.empty_like(x)
    for top in range(0, SIZE, TILE):
        for left in range(0, SIZE, TILE):
            up, back = min(top, GUESS), min(left, GUESS)
            tile = net.forward(x[..., top - up : top + TILE + GUESS, left - back : left + TILE + GUESS])
            y[..., top : top + TILE, left : left + TILE] = tile[..., up : up + TILE, back : back + TILE]
    return y


def main() -> None:
    net = local_contrast()
    x = cv2.dnn.blobFromImage(cv2.imread(str(PICTURE)), 1 / 255, (SIZE, SIZE))
    whole = net.forward(x)
    panels = []
    for name, y in (f"an overlap of {GUESS}", guessed(net, x)), ("forwardTiled", net.forwardTiled(x, TILE)):
        image = (y[0].transpose(1, 2, 0) * 255).round().clip(0, 255).astype(np.uint8)
        panels.append((f"{name}: off by up to {np.abs(y - whole).max() * 255:.0f} of 255", image))
    wrong = (np.abs(guessed(net, x) - whole)[0].max(0) * 255 * 8).clip(0, 255).astype(np.uint8)
    panels.insert(1, ("its error, eight times as bright", cv2.cvtColor(wrong, cv2.COLOR_GRAY2BGR)))
    cv2.imwrite(str(TARGET), side_by_side(f"A local-contrast model in tiles of {TILE} (photo: NASA)", panels))


if __name__ == "__main__":
    main()
