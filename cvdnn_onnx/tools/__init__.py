"""Finding out why engines disagree on a model, and mending it. The commands only print what these return."""

from cvdnn_onnx.tools.checking import check
from cvdnn_onnx.tools.comparing import compare
from cvdnn_onnx.tools.fixing import fix

__all__ = ["check", "compare", "fix"]
