"""The layer types. Importing this package registers them all."""

# ruff: noqa: F401, I001
from cvdnn_layers.ops import activations, bits, casting, control, convolution, cumulative, deformable, detection
from cvdnn_layers.ops import elementwise, generators, gguf, indexing, matrix, movement, ngrams, normalization, padding
from cvdnn_layers.ops import pointwise, pooling, quantized, random, recurrent, reduction, regions, resize, sampling
from cvdnn_layers.ops import selection, sequences, shape, signal
