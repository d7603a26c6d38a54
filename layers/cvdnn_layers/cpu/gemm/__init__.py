"""The GEMM that Convolution, Deconvolution and MatMul all come down to.

convolution, matmul, overlap_add      the lowerings; quantized has those for 8 bits
axis, algorithm, cost, choice         which algorithm, and which box
arguments, task                       the argument record, filled and read
staging, packing, microkernel         the parts of a task; winograd has their transforms
rounding, words                       from floats to pairs of int16, and from bytes to pairs or quads
"""
