"""The GEMM with pixels along its vectors, for planar maps and fed matrices. Its numbers are in one of ../formats.

convolution, matmul, overlap_add      the lowerings; quantized has those for 8 bits
axis, algorithm, cost, choice         which algorithm, and which box
arguments, task                       the argument record, filled and read
staging, packing, microkernel         the parts of a task; winograd has their transforms
"""
