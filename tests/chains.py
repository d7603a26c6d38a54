"""Models for the tests of tiles and streams. They are float64, where a pixel that is slightly wrong still shows."""

import numpy as np
from onnx import helper

import cvdnn_onnx as dnn
from models import graph_model

END = 2**62


class Chain:
    """Adds nodes one by one. An operand is a tensor's name, or a value to store."""

    def __init__(self, rank=2, seed=0, dtype=np.float64):
        self.rank, self.rng, self.dtype, self.nodes, self.stored = rank, np.random.default_rng(seed), dtype, [], {}

    def __call__(self, op, *operands, results=1, **attributes):
        name = f"{op.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{i}" for i, x in enumerate(operands)]
        self.stored |= {n: np.asarray(x) for n, x in zip(names, operands) if not isinstance(x, str)}
        outputs = [name, *[f"{name}:{i}" for i in range(1, results)]]
        self.nodes.append(helper.make_node(op, names, outputs, name=name, **attributes))
        return name if results == 1 else outputs

    def weights(self, *shape):
        return (self.rng.uniform(0.5, 1, shape) / np.prod(shape[1:])).astype(self.dtype)

    def conv(self, x, kernel=3, channels=(2, 2), op="Conv", **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [kernel // 2] * 2 * self.rank)
        return self(op, x, self.weights(*channels[::-1], *[kernel] * self.rank), **attributes)

    def sizes(self, x):
        return self("Shape", x, start=2)

    def reshaped(self, x, like, *sizes):
        """A size is a number, or a list with an axis of `like`."""
        parts = [self("Gather", self("Shape", like), n) if isinstance(n, list) else [n] for n in sizes]
        return self("Reshape", x, self("Concat", *parts, axis=0))

    def model(self, feeds, *outputs):
        return graph_model(self.nodes, feeds, self.stored, outputs or [self.nodes[-1].output[0]], opset=19)

    def net(self, feeds, *outputs):
        feeds = feeds if isinstance(feeds, dict) else {"x": feeds}
        return dnn.readNetFromONNX(self.model(feeds, *outputs).SerializeToString())

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, low, high, times=1):
        return self.rng.integers(low, high + 1, self.rank * times).tolist()

    def unet(self, x, join):
        """One level down and up again, and one of the ways in which exports mend an odd size."""
        two, axes = [2] * self.rank, list(range(2, 2 + self.rank))
        low = self.conv(self("MaxPool", x, kernel_shape=two, strides=two, ceil_mode=int(join == "crop")))
        if join == "resize":
            up = self("Resize", low, "", "", self("Shape", x), mode=self.pick("nearest", "linear", "cubic"))
            return self("Add", x, up)
        up = self.conv(low, 2, op="ConvTranspose", strides=two, pads=[0] * 2 * self.rank)
        if join == "crop":
            return self("Add", x, self("Slice", up, [0] * self.rank, self.sizes(x), axes))
        gap = self("Sub", self.sizes(x), self.sizes(up))
        half = self("Div", gap, [2])
        return self("Add", x, self("Pad", up, self("Concat", half, self("Sub", gap, half), axis=0), "", axes))

    def local_layer(self, x, streams):
        """Any layer that is local. With `streams`, none whose start depends on the whole length."""
        rank, pick, each, axes = self.rank, self.pick, self.each, list(range(2, 2 + self.rank))
        kinds = ["conv", "multiple", "same", "deconv", "pool", "pad", "slice", "resize", "unet", "residual", "shuffle"]
        match pick(*kinds):
            case "conv":
                return self.conv(x, pick(1, 2, 3, 4), strides=each(1, 2), dilations=each(1, 2), pads=each(0, 2, 2))
            case "same":
                strides = each(1, 1 if streams else 3)
                return self.conv(x, pick(2, 3, 4), strides=strides, auto_pad=pick("SAME_UPPER", "SAME_LOWER"))
            case "deconv":
                padding = pick({"pads": each(0, 1, 2)}, {"auto_pad": "SAME_UPPER"})
                return self.conv(x, pick(3, 4), op="ConvTranspose", strides=each(1, 3 if rank == 1 else 2), **padding)
            case "pool":
                window = {"kernel_shape": each(2, 3), "strides": each(1, 2), "pads": each(0, 1, 2)}
                return self("AveragePool", x, ceil_mode=pick(0, 1), count_include_pad=pick(0, 1), **window)
            case "pad":
                return self("Pad", x, each(-1, 3, 2), "", axes, mode=pick("constant", "reflect", "edge"))
            case "multiple":
                step, sizes = pick(2, 3, 4), self.sizes(x)
                missing = self("Sub", self("Mul", self("Div", self("Add", sizes, [step - 1]), [step]), [step]), sizes)
                return self("Pad", x, self("Concat", [0] * rank, missing, axis=0), "", axes, mode="reflect")
            case "slice":
                return self("Slice", x, each(0, 2), [pick(-1, -2, END) for _ in axes], axes, each(1, 2))
            case "resize":
                scales = np.float32([1, 1, *[pick(0.5, 1, 1.5, 2) for _ in axes]])
                transform = pick("half_pixel", "asymmetric", "pytorch_half_pixel")
                mode = pick("nearest", "linear", "cubic")
                return self("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=transform)
            case "unet":
                return self.unet(x, pick("pad", "crop") if streams else pick("pad", "crop", "resize"))
            case "shuffle" if rank == 2:
                return self("DepthToSpace", self.conv(x, 3, (2, 8)), blocksize=2, mode=pick("DCR", "CRD"))
        return self("Add", x, self("Tanh", self.conv(x, pick(3, 5))))


def random_chain(seed, rank, streams=False):
    """A Net of local layers, and an input for it."""
    chain, y = Chain(rank, seed), "x"
    for _ in range(chain.rng.integers(2, 7 - rank)):
        y = chain.local_layer(y, streams)
    x = chain.rng.uniform(0.1, 1, (1, 2, *chain.each(*{1: (200, 300), 2: (50, 70), 3: (20, 26)}[rank])))
    return chain.net(x), x
