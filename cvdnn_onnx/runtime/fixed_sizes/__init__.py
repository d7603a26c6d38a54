"""A file that was exported for one size, and is given another.

An exporter folds every size that it knows into the graph. Some graphs then depend on none, and take any. Others hold
the size in a Reshape, a table of anchors or a Slice, and would run on another and be wrong. To tell them apart, the
specs are carried through the graph at both sizes side by side (search.py), and each node is asked whether it follows
(holders.py). check.py says when that is needed.
"""

from cvdnn_onnx.runtime.fixed_sizes.check import Exported, SizeCheck, as_exported

__all__ = ["Exported", "SizeCheck", "as_exported"]
