"""Ceilings on what a model may ask for, checked before anything is allocated."""

from dataclasses import dataclass


@dataclass
class Limits:
    tensor_bytes: int = 16 << 30
    plan_bytes: int = 32 << 30
    nesting: int = 64


LIMITS = Limits()
