"""One Net over many sizes in random order, 0 and 1 among them. Each must give the bits that a fresh Net gives.

The models are chains of blocks that the optimizer fuses, and that fall back on their parts at some sizes only.
"""

from random import Random

import numpy as np
from onnx import helper

import cvdnn_onnx as dnn
from guarded import guarded
from models import graph_model

WIDTH = 16
CALLS = 10
LENGTHS = 0, 1, 1, 2, 3, 4, 7, 8, 9, WIDTH, WIDTH, 17, 40
SWAP = {"perm": [0, 2, 1]}

# A block makes a (batch, queries, WIDTH) of the latest such tensor "x", an earlier one "old", the input "memory",
# which is (batch, keys, WIDTH), and the input "mask", which is (queries, keys). It reads its own results by number.
BLOCKS = {
    "attention": [
        ("Transpose", "memory", SWAP),
        ("MatMul", "x 0"),
        ("Mul", "1 quarter"),
        ("Softmax", "2"),
        ("MatMul", "3 memory"),
    ],
    "masked attention": [
        ("Transpose", "memory", SWAP),
        ("MatMul", "x 0"),
        ("Add", "mask 1"),
        ("Softmax", "2"),
        ("MatMul", "3 memory"),
    ],
    "cosine attention": [
        ("ReduceSumSquare", "x last"),
        ("Sqrt", "0"),
        ("Div", "x 1"),
        ("Transpose", "old", SWAP),
        ("MatMul", "2 3"),
        ("Softmax", "4"),
        ("MatMul", "5 old"),
    ],
    "attention op": [("Attention", "x memory memory mask", {"q_num_heads": 2, "kv_num_heads": 2})],
    "causal attention op": [("Attention", "x old old", {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1})],
    "layer norm": [
        ("ReduceMean", "x last"),
        ("Sub", "x 0"),
        ("Pow", "1 two"),
        ("ReduceMean", "2 last"),
        ("Add", "quarter 3"),
        ("Sqrt", "4"),
        ("Div", "1 5"),
    ],
    "gelu": [("MatMul", "x matrix"), ("Erf", "0"), ("Add", "1 two"), ("Mul", "0 2")],
    "broadcast head": [("ReduceMean", "x middle"), ("MatMul", "0 matrix"), ("Add", "1 old"), ("Tanh", "2")],
    "padded convolution": [
        ("Transpose", "x", SWAP),
        ("Pad", "0 border"),
        ("Conv", "1 filters"),
        ("Relu", "2"),
        ("Transpose", "3", SWAP),
    ],
    "quantized product": [
        ("QuantizeLinear", "x quarter zero_point"),
        ("DequantizeLinear", "0 quarter zero_point"),
        ("DequantizeLinear", "bytes hundredth"),
        ("MatMul", "1 2"),
    ],
    "positions": [
        ("Shape", "x"),
        ("Gather", "0 one"),
        ("Range", "zero 1 one"),
        ("Cast", "2", {"to": 1}),
        ("Unsqueeze", "3 last"),
        ("Pow", "4 two"),
        ("Sin", "5"),
        ("Add", "x 6"),
    ],
    "triangle": [
        ("Shape", "x"),
        ("Gather", "0 one"),
        ("Range", "zero 1 one"),
        ("Unsqueeze", "2 last"),
        ("LessOrEqual", "2 3"),
        ("Cast", "4", {"to": 1}),
        ("MatMul", "5 x"),
    ],
    "halves": [("Slice", "x start half last"), ("Slice", "old half end last"), ("Concat", "1 0", {"axis": 2})],
    "cache": [("Concat", "memory x", {"axis": 1}), ("ReduceSum", "0 middle"), ("Mul", "1 hundredth"), ("Add", "x 2")],
    "selection": [("Greater", "x two"), ("NonZero", "0"), ("Cast", "1", {"to": 1}), ("ReduceSum", "2"), ("Add", "x 3")],
}


def stored_tensors(numbers):
    return {
        "matrix": numbers.standard_normal((WIDTH, WIDTH), np.float32) / 4,
        "filters": numbers.standard_normal((WIDTH, WIDTH, 3), np.float32) / 7,
        "bytes": numbers.integers(-40, 40, (WIDTH, WIDTH), np.int8),
        "zero_point": np.uint8(128),
        "border": [0, 0, 1, 0, 0, 1],
        **{name: np.float32(value) for name, value in {"hundredth": 0.01, "quarter": 0.25, "two": 2}.items()},
        "zero": 0,
        "one": 1,
        "middle": [1],
        "last": [-1],
        "start": [0],
        "half": [WIDTH // 2],
        "end": [WIDTH],
    }


def grow(random, numbers):
    nodes = []
    results = ["input"]
    for index in range(random.randint(1, 4)):
        names = {"x": results[-1], "old": random.choice(results)}
        for step, (op, operands, *attributes) in enumerate(BLOCKS[random.choice(list(BLOCKS))]):
            made = names[str(step)] = f"t{index}_{step}"
            inputs = [names.get(name, name) for name in operands.split()]
            nodes.append(helper.make_node(op, inputs, [made], **dict(*attributes)))
        results.append(made)
    nodes.append(helper.make_node("Relu", ["memory"], ["aside"]))  # last, so any slip before it shows
    outputs = dict.fromkeys([results[-1], random.choice(results[1:]), "aside"])
    model = graph_model(nodes, feeds_of(numbers, 1, 1, 1), stored_tensors(numbers), outputs, opset=23)
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value == 1:
                axis.Clear()
    return model


def feeds_of(numbers, batch, queries, keys):
    shapes = {"input": (batch, queries, WIDTH), "memory": (batch, keys, WIDTH), "mask": (queries, keys)}
    return {name: numbers.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def outcome(net, feeds, outputs):
    try:
        return [(y.shape, y.dtype, y.tobytes()) for y in net.forward(feeds, outputs)]
    except dnn.error as refusal:
        return str(refusal)


def judge_sizes(case):
    """Raises if the Net that has met other sizes differs from a fresh one."""
    random = Random(case)
    numbers = np.random.default_rng(case)
    model = grow(random, numbers)
    outputs = [y.name for y in model.graph.output]
    net = dnn.readNetFromONNX(model)
    verdict = "refused"
    for _ in range(CALLS):
        sizes = random.choice([0, 1, 1, 1, 1, 2, 2, 3]), random.choice(LENGTHS), random.choice(LENGTHS)
        feeds = {name: guarded(x, at_end=True) for name, x in feeds_of(numbers, *sizes).items()}
        expected = outcome(dnn.readNetFromONNX(model), feeds, outputs)
        assert outcome(net, feeds, outputs) == expected, f"it differs from a fresh Net at the sizes {sizes}"
        if not isinstance(expected, str):
            verdict = "matched"
    return verdict, ""
