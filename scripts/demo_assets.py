"""Make the demo's files: the Keras case, the 3x upscaler and its picture. Needs torch, scikit-image and OpenCV.

    python scripts/demo_assets.py

The upscaler learns from generated shapes and from four photographs that ship with scikit-image: by Lav Varshney,
Stefan van der Walt and Rachel Michetti (CC0) and by SpaceX (public domain). The demo's picture, cut from NASA's
public-domain portrait of Eileen Collins, is not among them.
"""

from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from onnx import numpy_helper
from skimage import data
from torch import nn

ASSETS = Path(__file__).parent.parent / "cvdnn_onnx" / "cli" / "assets"
PHOTOGRAPHS = (data.camera, data.chelsea, data.coffee, data.rocket)
SCALE, WIDTH, KERNEL, PATCH, BATCH, STEPS = 3, 24, 11, 24, 8, 6000
PAD = (KERNEL - SCALE) // 2
GRAPH = f"""
<ir_version: 8, opset_import: ["" : 13]>
upscaler (float[batch, 3, height, width] picture) => (float[batch, 3, out_height, out_width] upscaled) {{
    [conv1] c1 = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (picture, "body.0.weight", "body.0.bias")
    [relu1] r1 = Relu (c1)
    [conv2] c2 = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (r1, "body.2.weight", "body.2.bias")
    [relu2] r2 = Relu (c2)
    [conv3] c3 = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (r2, "body.4.weight", "body.4.bias")
    [relu3] r3 = Relu (c3)
    [join] joined = Concat <axis = 1> (picture, r3)
    [up] upscaled = ConvTranspose <kernel_shape = {[KERNEL] * 2}, strides = {[SCALE] * 2}, pads = {[PAD] * 4}>
        (joined, "up.weight", "up.bias")
}}
"""
KERAS_CASE = """
<ir_version: 3, opset_import: ["" : 1]>
keras (float[1, 28, 28, 1] x, float[1, 1, 4, 4] W) => (float[1, 83, 83, 1] y)
    <float[1, 1, 4, 4] W = {1, 3, 3, 1, 3, 9, 9, 3, 3, 9, 9, 3, 1, 3, 3, 1}> {
    [to_nchw] planar = Transpose <perm = [0, 3, 1, 2]> (x)
    [up] enlarged = ConvTranspose <
        kernel_shape = [4, 4], strides = [3, 3], auto_pad = "SAME_LOWER", output_shape = [-1, 1, 83, 83]
    > (planar, W)
    [to_nhwc] y = Transpose <perm = [0, 2, 3, 1]> (enlarged)
}
"""
rng = np.random.default_rng(0)


class Upscaler(nn.Module):
    """The deconvolution sees the picture as well as the features, and starts out as bicubic interpolation."""

    def __init__(self) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(channels, WIDTH, 3, padding=1) for channels in (3, WIDTH, WIDTH)]
        self.body = nn.Sequential(*[layer for conv in convolutions for layer in (conv, nn.ReLU())])
        self.up = nn.ConvTranspose2d(3 + WIDTH, 3, KERNEL, SCALE, PAD)
        impulse = cv2.resize(np.pad([[1.0]], 2), None, fx=SCALE, fy=SCALE, interpolation=cv2.INTER_CUBIC)
        with torch.no_grad():
            self.up.weight.zero_()
            self.up.bias.zero_()
            self.up.weight[range(3), range(3)] = torch.tensor(impulse[2:-2, 2:-2]).float()
            for conv in convolutions:
                nn.init.kaiming_normal_(conv.weight)
                conv.weight -= conv.weight.mean((2, 3), keepdim=True)

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        return self.up(torch.cat([picture, self.body(picture)], 1))


def generated() -> np.ndarray:
    """Overlapping discs and lines of every size, a little out of focus."""
    canvas = np.zeros((768, 768, 3), np.uint8)
    for radius in sorted(rng.pareto(1.2, 500) * 20 + 6, reverse=True):
        start, colour = rng.integers(768, size=2), (rng.uniform(0, 255) + rng.normal(0, 30, 3)).tolist()
        if rng.random() < 0.5:
            cv2.circle(canvas, start.tolist(), int(min(radius, 500)), colour, -1, cv2.LINE_AA)
        else:
            end = start + rng.integers(-200, 200, 2)
            cv2.line(canvas, start.tolist(), end.tolist(), colour, int(rng.integers(2, 20)), cv2.LINE_AA)
    return cv2.GaussianBlur(canvas, (0, 0), rng.uniform(0.8, 1.8))[::2, ::2]


def patch(picture: np.ndarray) -> np.ndarray:
    """The channels are shuffled, so that the model takes RGB and BGR alike."""
    side = SCALE * PATCH
    top, left = (rng.integers(size - side) for size in picture.shape[:2])
    cut = np.rot90(picture[top : top + side, left : left + side], rng.integers(4))
    return cut.transpose(2, 0, 1)[rng.permutation(3)]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    photographs = [np.atleast_3d(load()) * np.ones(3, np.uint8) for load in PHOTOGRAPHS]
    pictures = photographs * 4 + [generated() for _ in range(16)]
    model = Upscaler().to(memory_format=torch.channels_last)
    groups = [{"params": model.body.parameters()}, {"params": model.up.parameters()}]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [4e-3, 4e-4], STEPS, pct_start=0.1)
    for step in range(STEPS):
        sharp = torch.tensor(np.stack([patch(pictures[i]) for i in rng.integers(len(pictures), size=BATCH)])) / 255
        loss = nn.functional.mse_loss(model(nn.functional.avg_pool2d(sharp, SCALE)), sharp).log()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step}: {-10 * loss.item() / np.log(10):.2f} dB", flush=True)
    proto = onnx.parser.parse_model(GRAPH)
    proto.graph.initializer.extend(numpy_helper.from_array(w.numpy(), name) for name, w in model.state_dict().items())
    onnx.save(proto, ASSETS / "upscaler.onnx")
    onnx.save(onnx.parser.parse_model(KERAS_CASE), ASSETS / "keras_83.onnx")
    cv2.imwrite(str(ASSETS / "astronaut.png"), data.astronaut()[15:255, 156:468, ::-1])


if __name__ == "__main__":
    main()
