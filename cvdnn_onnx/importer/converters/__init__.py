"""The converters, by subject. Importing this package registers them all."""

from cvdnn_onnx.importer.converters import convolution, elementwise, generators, sequences, tensors  # noqa: F401
