"""The shape of the pytree that a stream's tensors came from, where their names do not show it."""

from typing import Literal

from msgspec import Struct

Empty = Literal["None", "Dict", "List", "Tuple"]


class Branch(Struct, frozen=True, array_like=True):
    """The way from the root to one tensor, or to a node with nothing in it."""

    path: tuple[int | str, ...]  # An int is a place in a sequence, and a str is any other key.
    tensor: str | None = None
    empty: Empty = "None"


Outline = tuple[Branch, ...]


def is_implied(outline: Outline) -> bool:
    """Returns whether the tree is one flat dict, or what splitting its names at dots gives."""
    is_flat = all(branch.path == (branch.tensor,) for branch in outline)
    return is_flat or all(b.tensor and b.path == tuple(b.tensor.split(".")) for b in outline)


def under(outline: Outline, prefix: str) -> Outline:
    """Returns the subtree whose tensors' names begin with `prefix`: empty, or ending in a dot."""
    if not prefix:
        return outline
    return tuple(
        Branch(
            branch.path[depth:], branch.tensor and branch.tensor.removeprefix(prefix), branch.empty
        )
        for branch in outline
        for depth in range(len(branch.path))
        if "".join(f"{key}." for key in branch.path[:depth]) == prefix
    )
