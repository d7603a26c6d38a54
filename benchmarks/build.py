"""Build or download the benchmark's models, as FOLDER/SUITE/NAME.onnx with the inputs in NAME.npz.

A model that is there already is kept. Each NAME.json beside this script is a suite of deconvolution layers.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import architectures
import numpy as np
import onnx
import published
import torch
from onnx import helper
from onnxruntime import quantization
from published import Case
from results import FOLDER, SUITES
from torch import nn

OPSET = 17
RESIZABLE = {"fsrcnn", "hifigan", "unet2d"}  # tiles.py and models.py run them at other sizes
INT8 = {
    "qdq": ["mobilenet_v2", "resnet50", "unet2d", "yolo_style"],
    "qoperator": ["mobilenet_v2", "resnet50"],
    "dynamic": ["minilm", "vit_small"],
}
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def layer(name: str, x: list[int], w: list[int], **attributes: Any) -> Case:
    random = np.random.default_rng(0)
    stored = {"w": random.normal(0, w[0] ** -0.5, w), "b": random.normal(0, 1, w[1] * attributes.get("group", 1))}
    graph = helper.make_graph(
        [helper.make_node("ConvTranspose", ["x", *stored], ["y"], kernel_shape=w[2:], **attributes)],
        name,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * len(x))],
        [onnx.numpy_helper.from_array(array.astype(np.float32), key) for key, array in stored.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", OPSET)])
    return model, {"x": random.standard_normal(x, np.float32)}


def _to_unit_size(module: nn.Module, inputs: Any, y: torch.Tensor) -> torch.Tensor:
    size = y.square().mean().sqrt()
    for parameter in module.parameters():
        parameter /= size
    return y / size


def _learn_statistics(norm: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    norm.running_var, norm.running_mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)


@torch.no_grad()
def imitate_training(net: nn.Module, x: torch.Tensor) -> None:
    """Draw dense weights of both signs, and scale each layer so that its result for `x` has an RMS of 1.

    A library's own initial values have zeros and ones that an engine can drop, and let activations fade.
    Batch norms get the statistics of `x`, without which the biases would drown the input.
    """
    hooks = []
    for module in net.eval().modules():
        if isinstance(module, WEIGHTED):
            module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
            hooks.append(module.register_forward_hook(_to_unit_size))
        elif isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d | nn.LayerNorm):
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0.7, 0.3)  # around 0, a deep random net magnifies rounding as no trained one does
            if not isinstance(module, nn.LayerNorm):
                hooks.append(module.register_forward_pre_hook(_learn_statistics))
        else:  # layer scales, slopes and embeddings
            for parameter in module.parameters(recurse=False):
                parameter.normal_(0, 0.3)
    net(x)
    for hook in hooks:
        hook.remove()


def exported(name: str, make: Callable[[], nn.Module], shape: tuple[int, ...]) -> Case:
    torch.manual_seed(0)
    net = make()
    x = torch.randn(shape)
    imitate_training(net, x)
    open_axes = {"input": dict(zip(range(2, x.ndim), ["rows", "columns"]))} if name in RESIZABLE else None
    file = BytesIO()
    torch.onnx.export(net, (x,), file, input_names=["input"], dynamic_axes=open_axes, opset_version=OPSET, dynamo=False)
    return onnx.load_from_string(file.getvalue()), {"input": x.numpy()}


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, feeds: dict[str, np.ndarray]) -> None:
        self._samples = iter([feeds])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


def quantized(build: Callable[[], Case], form: str) -> Case:
    """By onnxruntime's quantizer: uint8 activations, and int8 weights with a scale for each channel."""
    model, feeds = build()
    # Without VNNI, onnxruntime's sums saturate on weights of the full range, and it could not be the reference.
    weights = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        if form == "dynamic":
            quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"], **weights)
        else:
            layout = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            activations = quantization.QuantType.QUInt8
            quantization.quantize_static(model, path, OneSample(feeds), layout, activation_type=activations, **weights)
        return onnx.load(path), feeds


def recipes() -> dict[str, dict[str, Callable[[], Case]]]:
    """By suite and name."""
    suites = {
        path.stem: {spec["name"]: partial(layer, **spec) for spec in json.loads(path.read_text())}
        for path in Path(__file__).parent.glob("*.json")
    }
    for suite, random, trained in [
        ("decoders", architectures.DECODERS, published.DECODERS),
        ("everyday", architectures.EVERYDAY, published.EVERYDAY),
    ]:
        suites[suite] = {name: partial(exported, name, *recipe) for name, recipe in random.items()} | trained
    networks = suites["decoders"] | suites["everyday"]
    suites["int8"] = {
        f"{name}_{form}": partial(quantized, networks[name], form) for form, names in INT8.items() for name in names
    }
    return suites


def main() -> None:
    suites = recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(SUITES))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    for suite in options.suites:
        (options.folder / suite).mkdir(parents=True, exist_ok=True)
        for name, build in suites[suite].items():
            path = options.folder / suite / f"{name}.onnx"
            if not path.with_suffix(".npz").exists():  # it is written last
                model, feeds = build()
                onnx.save(model, path)
                np.savez(path.with_suffix(".npz"), **feeds)
                print(path, flush=True)


if __name__ == "__main__":
    main()
