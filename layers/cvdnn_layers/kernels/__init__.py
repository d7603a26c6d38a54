"""Native code, compiled by Numba. Kernels know addresses and integers, never layers, and check no bounds.

A kernel is a Python function that writes code when it runs: see ir.py. It takes four addresses or
integers, then its variant: plain values that it is specialised on. Sizes are never part of a variant.
"""
