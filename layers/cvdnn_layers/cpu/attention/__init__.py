"""Fused attention: its kernel, and its lowering."""
