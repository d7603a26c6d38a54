"""Ways to damage a model or its feeds, in place."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [-(2**63), -(2**31), -7, -2, -1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 9, 64, 1000, 2**31, 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.3, 2.5, 1e-30, 1e30, np.inf, np.nan]
WORDS = ["", "VALID", "SAME_UPPER", "NOTSET", "linear", "cubic", "wrap", "tf_crop_and_resize", "add", "CRD", b"\xff"]
DTYPES = ["float32", "float64", "float16", "int64", "int32", "uint8", "bool"]


def changed(random, value):
    """A value near this one, or an extreme of its kind."""
    if isinstance(value, list):
        value, at = list(value), random.randrange(len(value) or 1)
        edits = [[changed(random, value[at])]] * 4 + [[], value[at : at + 1] * 2] if value else [[1]]
        value[at : at + 1] = random.choice(edits)
        return value
    if isinstance(value, int):
        return int(np.clip(random.choice([value - 1, value + 1, *random.sample(INTEGERS, 3)]), -(2**63), 2**63 - 1))
    if isinstance(value, float | bytes):
        return random.choice(FLOATS if isinstance(value, float) else WORDS)
    return value


def changed_array(random, array):
    if random.random() < 0.15:
        return array.astype(random.choice(DTYPES))
    if array.size and random.random() < (0.7 if array.size < 12 else 0.1):
        array, at = array.copy(), random.randrange(array.size)
        array.flat[at] = np.array(changed(random, array.flat[at].item())).astype(array.dtype)
        return array
    return np.resize(array, [size if 0 <= size <= 64 else 1 for size in changed(random, list(array.shape))])


def attribute(random, model, feeds):
    """Change or drop an attribute, or set one that the op's schema offers."""
    node = random.choice(model.graph.node)
    if node.attribute and random.random() < 0.7:
        old = node.attribute.pop(random.randrange(len(node.attribute)))
        name, value = old.name, helper.get_attribute_value(old)
    else:
        offered = sorted(onnx.defs.get_schema(node.op_type).attributes.items()) or [("axis", None)]
        name, schema = random.choice(offered)
        value = {"FLOAT": 1.0, "STRING": b"", "INTS": [1, 1], "FLOATS": [1.0]}.get(schema and schema.type.name, 1)
    value = random.choices([changed(random, value), random.choice([1, 1.5, b"x", [1], [0.5]]), None], [18, 1, 1])[0]
    if value is not None:
        node.attribute.append(
            helper.make_attribute(name, value, attr_type=AttributeProto.INTS if value == [] else None)
        )


def stored(random, model, feeds):
    if model.graph.initializer:
        tensor = random.choice(model.graph.initializer)
        tensor.CopyFrom(numpy_helper.from_array(changed_array(random, numpy_helper.to_array(tensor)), tensor.name))


def fed(random, model, feeds):
    value = random.choice(model.graph.input)
    array = feeds[value.name] = changed_array(random, feeds[value.name])
    value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), None))


def wiring(random, model, feeds):
    graph = model.graph
    names = ["", "nothing", *feeds, *(t.name for t in graph.initializer), *(y for n in graph.node for y in n.output)]
    node = random.choice(graph.node)
    wires = random.choice([node.input, node.input, node.input, node.output])
    at = random.randrange(len(wires) + 1)
    wires[at : at + 1] = random.sample(names, random.choice([0, 1, 1, 1, 2]))


def identity(random, model, feeds):
    node, chance = random.choice(model.graph.node), random.random()
    if chance < 0.6:
        node.op_type = random.choice(sorted({s.name for s in onnx.defs.get_all_schemas() if not s.domain}))
        del node.attribute[: random.choice([0, 99, 99])]
    elif chance < 0.9:
        model.opset_import[0].version = random.randrange(-1, 30)
    else:
        node.domain = "com.example"


def header(random, model, feeds):
    """Make a tensor's dims disagree with its data. It comes last, since nothing can read that tensor afterwards."""
    if model.graph.initializer:
        tensor = random.choice(model.graph.initializer)
        tensor.dims[:] = changed(random, list(tensor.dims))


def damaged(random, model, feeds):
    """The bytes of a model that has suffered up to three mutations."""
    for _ in range(random.choice([0, 0, 1, 1, 1, 1, 2, 3]) if model.graph.node else 0):
        with np.errstate(all="ignore"):
            random.choice([attribute] * 4 + [stored] * 3 + [fed, fed, wiring, wiring, identity])(random, model, feeds)
    if random.random() < 0.02:
        header(random, model, feeds)
    data = bytearray(model.SerializeToString())
    if random.random() < 0.12:
        # The nodes lie near the start, and the inputs and opsets near the end; between them are only weights.
        at = random.randrange(-100, 300) % len(data)
        data[at : at + 1] = random.choice([[data[at] ^ 1 << random.randrange(8)]] * 6 + [[0], [255], [], [1, 1]])
    return bytes(data)
