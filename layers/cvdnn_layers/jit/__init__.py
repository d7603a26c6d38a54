"""From Python to machine code, through Numba. Nothing here knows of layers.

A kernel is a Python function that writes code when it runs: see ir.py. It takes up to four addresses or integers,
and then its variant: the plain values that it is specialised on. Sizes are never part of a variant.
"""
