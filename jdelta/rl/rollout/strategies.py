"""The ways to take one step."""

from typing import Literal, NamedTuple

from jdelta.drafter.tree import Shape

Drafter = Literal["ngram", "eagle"]
DRAFTERS: tuple[Drafter, ...] = ("ngram", "eagle")

# In one step, over all rows. More would outgrow the scratch for logits, and an H100 is then busy
# with arithmetic, so that checking a token costs as much as sampling it.
MOST_CHECKED = 256


class Strategy(NamedTuple):
    drafter: Drafter | None
    shape: Shape


PLAIN = Strategy(None, Shape(depth=0, width=1, nodes=1))
NGRAM = Strategy("ngram", Shape(depth=3, width=1, nodes=4))
SINGLE = Strategy("eagle", Shape(depth=1, width=1, nodes=2))
CHAIN = Strategy("eagle", Shape(depth=3, width=1, nodes=4))
TREE = Strategy("eagle", Shape(depth=6, width=3, nodes=8))
WIDE_TREE = Strategy("eagle", Shape(depth=6, width=4, nodes=16))
LARGE_TREE = Strategy("eagle", Shape(depth=8, width=4, nodes=32))
WITH_EAGLE = (SINGLE, CHAIN, TREE, WIDE_TREE, LARGE_TREE)
