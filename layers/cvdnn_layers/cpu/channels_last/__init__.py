"""Kernels whose vectors lie along the channels. They serve maps that lie channels last, and any stored matrix.

relaid                        the lowering of a layer whose maps have another layout
product, cost                 the GEMM on rows: which way to run it, and what that takes
task, gather, multiply        its task, how that comes by its rows, and its register tile
winograd, packing             its transforms, and its weights
depthwise, pooling, window    what slides over each channel alone
finishing                     the epilogue, for all of them
"""
