"""Running a graph: its programs, and their plans for each size."""
