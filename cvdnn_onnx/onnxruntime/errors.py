"""The exceptions that programs catch from onnxruntime. Each is also a `cvdnn_onnx.error`."""

from cvdnn_layers.base import error


class Refusal(error):
    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args


# Where onnxruntime raises one of Python's own.
class WrongValue(Refusal, ValueError): ...


class WrongType(Refusal, TypeError): ...


class Misuse(Refusal, RuntimeError): ...


class StatusError(Refusal):
    """Its text starts as onnxruntime's does, since some programs look for the status there."""

    status = ""

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(StatusError):
    status = "1 : FAIL"


class InvalidArgument(StatusError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(StatusError):
    status = "3 : NO_SUCHFILE"


class InvalidProtobuf(StatusError):
    status = "7 : INVALID_PROTOBUF"


class NotImplemented(StatusError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(StatusError):
    status = "10 : INVALID_GRAPH"


# Programs name these in `except` clauses, but nothing here raises them.
class NoModel(StatusError):
    status = "4 : NO_MODEL"


class EngineError(StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class ModelLoaded(StatusError):
    status = "8 : MODEL_LOADED"


class EPFail(StatusError):
    status = "11 : EP_FAIL"


def unavailable(option: str, reason: str) -> NotImplemented:
    return NotImplemented(f"{option} is not available in cvdnn-onnx: {reason}")
