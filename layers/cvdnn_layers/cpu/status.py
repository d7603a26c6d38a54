"""How a kernel refuses a value that only the run can see, such as an index that is data.

It writes the rule that was broken, the value and the limit into the first line of its scratch, and must then leave that
value alone. The executor stops after the step, and Python or C puts the three numbers into words.
"""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.launch import LINE_BYTES, Scratch
from cvdnn_layers.jit.ir import Int, Pointer, ints
from cvdnn_layers.jit.scalar import scalar, view


class Rule(IntEnum):
    """0 stands for none."""

    INDEX = auto()
    FLAT_INDEX = auto()
    DIVISOR = auto()
    OVERLAP = auto()
    IMAGE = auto()
    CORNER = auto()
    LENGTH = auto()
    START = auto()


WORDING = {
    Rule.INDEX: "index {value} is out of range for an axis of size {limit}: "
    "it must be at least -{limit}, and less than {limit}",
    Rule.FLAT_INDEX: "index {value} is out of range for {limit} elements: it must be at least 0, and less than {limit}",
    Rule.DIVISOR: "the divisor holds a 0, but integers cannot be divided by zero",
    Rule.OVERLAP: "iou_threshold is NaN or out of range, but must be from 0 to 1",
    Rule.LENGTH: "sequence_lens holds {value}, but each must be from 0 to the input's {limit} steps",
    Rule.START: "write_indices holds {value}, but these steps must start from 0 to {limit}",
    Rule.IMAGE: "a box has the batch index {value}, but the input has {limit} images",
    Rule.CORNER: "box {value} has a corner that is NaN or far off the feature map, but it must be within {limit} of 0",
}


class Breach(NamedTuple):
    rule: int
    value: int
    limit: int

    def __str__(self) -> str:
        return WORDING[Rule(self.rule)].format(value=self.value, limit=self.limit)


_BREACH_AT = 8  # bytes into the scratch


def breach_in(scratch: Scratch) -> Pointer:
    """In a kernel: the words of a Breach."""
    return ints(scratch.address + _BREACH_AT)


def emit_refusal(scratch: Scratch, rule: Rule, value: Int, limit: Int) -> None:
    """For a kernel that writes IR."""
    words = breach_in(scratch)
    for i, word in enumerate((int(rule), value, limit)):
        words[i] = word


@scalar
def refuse(scratch: int, rule: Rule, value: int, limit: int) -> None:
    """For a scalar kernel, whose scratch starts after the first line."""
    words = view(scratch - LINE_BYTES + _BREACH_AT, np.int64, 3)
    words[0] = rule.value
    words[1] = value
    words[2] = limit
