"""The layer types. Importing this package registers them all."""

# ruff: noqa: F401, I001
from cvdnn_layers.ops import activations, casting, control, convolution, cumulative, elementwise, generators, gguf
from cvdnn_layers.ops import indexing, matrix, movement, ngrams, normalization, padding, ufuncs, pooling, quantized
from cvdnn_layers.ops import random, recurrent, reduction, regions, resize, sampling, selection, sequences, shape
from cvdnn_layers.ops import signal
