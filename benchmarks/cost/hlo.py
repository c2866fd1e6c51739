"""The kernels of a compiled program and the bytes that each moves, from its optimised HLO.

A kernel writes its result and reads what that needs of each operand, once. So a slice or a gather
reads only what it returns, and an update in place writes only the update. Caches are ignored: an
array that one kernel leaves for the next counts twice, however small it is.
"""

import collections
import math
import re
from typing import NamedTuple

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
SECTOR_BYTES = 32  # The least that memory gives or takes.

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_UPDATES = {"scatter": -1, "dynamic-update-slice": 1}  # Which operand is the update.
_HEAD = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_LINE = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Op(NamedTuple):
    name: str
    kind: str
    elements: int
    bytes: int
    operands: list[str]
    text: str


class Kernel(NamedTuple):
    op: Op
    bytes: float
    scattered: float  # Further bytes, if each gathered or scattered word costs a whole sector.

    @property
    def is_pallas(self):
        return self.op.kind == "custom-call" and "mosaic_gpu" in self.op.text


def kernels(compiled, rounds=None):
    """Every kernel that one run launches. A Pallas kernel counts all of its operands.

    A loop that ends on a value is taken to have `rounds`.
    """
    computations = _parse(compiled.as_text())

    def walk(name):
        ops = computations[name]
        for op in ops.values():
            if op.kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.text)
                yield from list(walk(_called(op, "body"))) * (int(trips[1]) if trips else rounds)
            elif op.kind == "call":
                yield from walk(_called(op, "to_apply"))
            elif "kind=kCustom" in op.text:
                inner = [k for k in walk(_called(op, "calls")) if k.op.kind == "custom-call"]
                # Either a kernel whose operands are sliced in place, or a fused product.
                yield from inner or [_reading_all(op, ops)]
            elif op.kind == "fusion":
                yield Kernel(op, *_fusion_traffic(computations[_called(op, "calls")]))
            elif op.kind not in _FREE:
                yield _reading_all(op, ops)

    return list(walk("ENTRY"))


def collectives(compiled):
    return len(COLLECTIVE.findall(compiled.as_text()))


def collective_bytes(compiled):
    """For each collective that one run launches, its whole array: the larger of its two sides."""
    total = 0
    for op, moved, _ in kernels(compiled):
        if COLLECTIVE.match(op.kind) and not op.kind.endswith("-done"):
            given = moved - op.bytes
            # The result of one that only starts has its operands in it too.
            total += max(given, op.bytes - given * op.kind.endswith("-start"))
    return total


def _reading_all(op, ops):
    return Kernel(op, op.bytes + sum(ops[name].bytes for name in op.operands), 0)


def _parse(text):
    """For each computation its operations by name, with the root last."""
    computations, ops = {}, None
    for line in text.splitlines():
        if head := _HEAD.match(line):
            ops = computations["ENTRY" if head[1] else head[2]] = {}
        elif found := _LINE.match(line):
            name, arrays, kind, operands = found.groups()
            elements = size = 0
            for bits, shape in _ARRAY.findall(arrays):
                count = math.prod(int(extent) for extent in shape.split(",") if extent)
                elements += count
                size += count * max(int(bits or 8) // 8, 1)
            ops[name] = Op(name, kind, elements, size, re.findall(r"%([\w.\-]+)", operands), line)
    return computations


def _called(op, attribute):
    return re.search(rf"{attribute}=%?([\w.\-]+)", op.text)[1]


def _fusion_traffic(ops):
    """Works back from the root, counting the elements that are needed of each operation."""
    *_, root = ops.values()
    needed = collections.Counter({root.name: root.elements})
    picked = collections.Counter()  # Of those, the ones at places that are known only at run time.
    moved, scattered = root.bytes, 0
    for op in reversed(ops.values()):
        count = min(needed[op.name], op.elements)
        width = op.bytes / max(op.elements, 1)
        operands = [ops[name] for name in op.operands]
        if op.kind == "parameter":
            moved += count * width
            scattered += min(picked[op.name] * (SECTOR_BYTES - width), op.bytes - count * width)
        elif op.kind in _UPDATES:
            update = operands[_UPDATES[op.kind]]
            moved += update.bytes - op.bytes
            if op.kind == "scatter":  # Part of a sector is written by reading it and writing it.
                scattered += min(update.elements * 2 * SECTOR_BYTES, 2 * op.bytes) - update.bytes
            needed.update({operand.name: operand.elements for operand in operands[1:]})
            continue
        for index, operand in enumerate(operands):
            needed[operand.name] += count * _fan_in(op, operand)
            picked[operand.name] += count if (op.kind, index) == ("gather", 0) else picked[op.name]
    return moved, scattered


def _fan_in(op, operand):
    """How many of an operand's elements go into one of the result's, on average."""
    if op.kind == "reduce-window":
        return math.prod(map(int, re.search(r"size=([\dx]+)", op.text)[1].split("x")))
    return operand.elements / op.elements if op.kind in ("concatenate", "reduce", "tuple") else 1
