"""Moved to substitutes.py."""

from cvdnn_layers.substitutes import Attention  # noqa: F401
