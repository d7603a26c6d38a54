"""The demo's second half. scripts/demo_assets.py makes the files in assets/."""

from pathlib import Path

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_onnx.cli.drawing import side_by_side
from cvdnn_onnx.cli.images import read_image
from cvdnn_onnx.net import Net
from cvdnn_onnx.opencv import import_cv2, import_cv2_dnn

ASSETS = Path(__file__).parent / "assets"
KERAS_CASE = ASSETS / "keras_83.onnx"
UPSCALER = ASSETS / "upscaler.onnx"
PICTURE = ASSETS / "astronaut.png"
SCALE = 3


def upscale(net: Net, path: Path = PICTURE) -> tuple[dict[str, float], Array]:
    """Shrink a picture and enlarge it again. Gives each method's PSNR against the original, and the results."""
    cv2 = import_cv2("the demo's picture")
    original = read_image(path)
    size = original.shape[1::-1]
    small = cv2.resize(original, None, fx=1 / SCALE, fy=1 / SCALE, interpolation=cv2.INTER_AREA)
    y = net.forward(import_cv2_dnn("the demo's picture").blobFromImage(small, 1 / 255))
    results = {
        "input": cv2.resize(small, size, interpolation=cv2.INTER_NEAREST),
        "bicubic": cv2.resize(small, size, interpolation=cv2.INTER_CUBIC),
        "deconvolution": (y[0].transpose(1, 2, 0) * 255).round().clip(0, 255).astype(np.uint8),
    }
    scores = {name: cv2.PSNR(original, image) for name, image in results.items()}
    panels = [(f"{name}, {scores[name]:.1f} dB", image) for name, image in results.items()]
    zoomed = [(caption, image.repeat(2, 0).repeat(2, 1)) for caption, image in panels]
    return scores, side_by_side(f"{SCALE}x upscaling of a picture that the model never saw (photo: NASA)", zoomed)
