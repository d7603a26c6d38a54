"""Reading a model as onnxruntime does: with its sizes overridden, and with an exception for each kind of fault."""

import os

from cvdnn_layers.base import error
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.importer import import_graph, load_model
from cvdnn_onnx.importer.functions import standard
from cvdnn_onnx.importer.protos import pb
from cvdnn_onnx.importer.schema import find_schema
from cvdnn_onnx.net import custom
from cvdnn_onnx.onnxruntime import errors
from cvdnn_onnx.onnxruntime.options import EXTERNAL_DATA_FOLDER, SessionOptions
from cvdnn_onnx.onnxruntime.signature import Signature
from cvdnn_onnx.problems import refuse_problems, stopped


def read(source: str | os.PathLike[str] | bytes, options: SessionOptions) -> tuple[Graph, Signature]:
    if not isinstance(source, str | os.PathLike | bytes):
        raise errors.WrongType(f"the model is a {type(source).__name__}, but must be a path or bytes")
    try:
        model = load_model(source)
    except error as refusal:
        exists = isinstance(source, bytes) or os.path.exists(source)
        raise (errors.InvalidProtobuf if exists else errors.NoSuchFile)(str(refusal)) from None
    if model.folder is None:
        model = model._replace(folder=options.config_entries.get(EXTERNAL_DATA_FOLDER))
    _override_sizes(model.proto, options)
    try:
        graph = import_graph(model, lenient=True, custom=custom.builders())
    except error as refusal:
        raise errors.InvalidGraph(str(refusal)) from None
    try:
        if any(stopped(graph)):  # a run may ask for every output
            refuse_problems(graph.nodes)
    except error as refusal:
        raise _class_for_problems(model.proto, graph)(str(refusal)) from None
    return graph, Signature(model.proto, graph)


def _class_for_problems(proto: pb.ModelProto, graph: Graph) -> type[errors.StatusError]:
    """As onnxruntime tells them apart: an op of another domain, one that ONNX lacks, and one that cannot run."""
    faulty = {node.type for node in graph.nodes if node.problem}
    if any(node.op_type in faulty and standard(node.domain) for node in proto.graph.node):
        return errors.Fail
    return errors.NotImplemented if all(find_schema(op, 1) for op in faulty) else errors.InvalidGraph


def _override_sizes(proto: pb.ModelProto, options: SessionOptions) -> None:
    for x in proto.graph.input:
        for axis in x.type.tensor_type.shape.dim:
            size = options.sizes_by_name.get(axis.dim_param, options.sizes_by_denotation.get(axis.denotation.lower()))
            if size is None:
                continue
            if axis.dim_value > 0 and axis.dim_value != size:
                raise errors.InvalidArgument(
                    f"input {x.name!r} fixes its axis {axis.denotation} at {axis.dim_value}, but the override is {size}"
                )
            axis.dim_value = size
