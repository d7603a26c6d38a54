"""From Python to machine code, through Numba and its LLVM. Nothing here knows of layers.

A kernel takes up to four addresses or integers, and then its variant: the plain values that it is specialised on. Sizes
are never part of a variant. A vector kernel is a Python function that writes code when it runs (ir.py), and one that
branches is plain loops (scalar.py). loader.py compiles either for this process's target (target.py), and caches it.
"""
