"""Planning a graph for given shapes, and running the plans."""
