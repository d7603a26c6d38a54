"""Moving each DequantizeLinear on to where its floats are needed, so that the layers before that work on bytes."""

from dataclasses import replace

from cvdnn_layers.ops.casting import DequantizeLinear
from cvdnn_layers.ops.elementwise import is_fusable
from cvdnn_layers.substitutes import MeanOfBytes, Rescale
from cvdnn_onnx.graph import Graph, Node, prune
from cvdnn_onnx.optimize.requantizing import single_step

_PICKING = "DepthToSpace Flatten Identity MaxPool Reshape Slice Split Squeeze Transpose Unsqueeze".split()


def dequantize_late(graph: Graph) -> Graph:
    """MaxPool(DQ(x)) is DQ(MaxPool(x)), and so it is with a mean, and with any layer that only picks elements."""
    names = graph.names()
    dequantizers: dict[str, Node] = {}
    nodes = []
    for node in graph.nodes:
        source = dequantizers.get(node.inputs[0]) if node.inputs else None
        if type(node.layer) is DequantizeLinear and single_step(node, graph.constants):
            dequantizers[node.outputs[0]] = node
        if not source or not (node.layer.shape_only or _only_picks(node) or _averages(node)):
            nodes.append(node)
            continue
        inputs = source.inputs[0], *node.inputs[1:]
        if node.layer.shape_only:
            nodes.append(replace(node, inputs=inputs))
            continue
        steps = tuple(names.fresh(f"{name} in steps") for name in node.outputs)
        pairs = zip(steps, node.outputs)
        after = [replace(source, inputs=(x, *source.inputs[1:]), outputs=(y,)) for x, y in pairs]
        if _averages(node):
            mean = replace(node, layer=MeanOfBytes(node.layer), inputs=inputs, outputs=steps)
            nodes += [mean, replace(after[0], layer=Rescale({}))]
        else:
            nodes += [replace(node, inputs=inputs, outputs=steps), *after]
            dequantizers.update(zip(node.outputs, after))
    return prune(replace(graph, nodes=tuple(nodes)), graph.outputs)


def _only_picks(node: Node) -> bool:
    if node.type == "Resize":
        extrapolates = node.params.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.params.get("mode", "nearest") == "nearest" and not extrapolates
    return node.type in _PICKING and all(node.outputs) and not node.params.get("indices")


def _averages(node: Node) -> bool:
    """Pads that count are 0 as floats, and so would have to be the zero point."""
    is_plain_pool = node.type == "AveragePool" and not node.params.get("count_include_pad")
    return is_plain_pool or node.type in ("GlobalAveragePool", "ReduceMean")


def dequantize_for_each_reader(graph: Graph) -> Graph:
    """Each elementwise reader can then take its own into its pass, and read a quarter of the bytes."""
    names = graph.names()
    nodes = []
    for node in graph.nodes:
        copies = {}
        for name in dict.fromkeys(node.inputs) if is_fusable(node.layer) and not node.parts else ():
            maker = graph.makers.get(name)
            if maker and type(maker.layer) is DequantizeLinear and is_fusable(maker.layer) and graph.uses(name) > 1:
                copies[name] = names.fresh(name)
                nodes.append(replace(maker, outputs=(copies[name],)))
        nodes.append(replace(node, inputs=tuple(copies.get(name, name) for name in node.inputs)) if copies else node)
    return prune(replace(graph, nodes=tuple(nodes)), graph.outputs)
