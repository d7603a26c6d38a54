"""Schedules as a C library, compiled ahead of time. It holds the same kernels, tables and executor that Python runs.

image.py lays out one target's schedules as words, with references in place of addresses. objects.py makes one object
file of some images, and sources.py the header and the C file that starts the threads.
"""
