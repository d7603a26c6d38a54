"""From a graph and its inputs' specs to a schedule of calls. template.py shows how the parts fit."""
