"""The ways in which a step may speculate, and the tokens that each can be expected to give."""

from typing import Literal, NamedTuple

from jdelta.drafter.proposers import TreeShape

Drafter = Literal["ngram", "eagle"]  # EAGLE's trees have the n-grams' guesses in them too.
DRAFTERS: tuple[Drafter, ...] = ("ngram", "eagle")

_BREADTH = 0.2  # A tree of 4 k nodes misses about k ** -_BREADTH times as often as a chain.
_FORESIGHT = 0.5  # How far sharing among many rows gets towards checking only the right drafts.


class Strategy(NamedTuple):
    """How a step drafts, and how much of that it checks."""

    drafter: Drafter | None
    shape: TreeShape
    checked: int  # Tokens for each row of the batch. If it is below the nodes, the rows share them.

    def tokens_per_step(self, chance: float, live: int = 1, rows: int = 1) -> float:
        """Returns the tokens that each of `live` rows can expect, in a batch of `rows`.

        `chance` is how often the drafter's first choice is right.
        """
        drafts = min(self.checked * rows / live, self.shape.nodes) - 1
        if not self.shape.is_chain:  # One that is never right gains nothing from a second guess.
            chance = min(1 - (1 - chance) * max((drafts + 1) / 4, 1) ** -_BREADTH, 1.5 * chance)
        by_depth = [chance ** (depth + 1) for depth in range(self.shape.depth)]
        evenly = sum(x * min(max(drafts - depth, 0), 1) for depth, x in enumerate(by_depth))
        at_best = min(sum(by_depth), drafts)
        return 1 + evenly + _FORESIGHT * (1 - 1 / live) * (at_best - evenly)


class Load(NamedTuple):
    """The requests that are ready to decode."""

    live: int
    rows: int  # The smallest batch that holds them.
    tokens: int  # In their pages, in all.

    def first(self, rows: int) -> "Load":
        """Returns the part that a batch of so many rows takes."""
        return self if rows >= self.live else Load(rows, rows, self.tokens * rows // self.live)


class Program(NamedTuple):
    """A decoding program, among those for one cache and one kind of sampling."""

    rows: int
    strategy: Strategy

    @property
    def checked(self) -> int:
        """The tokens that go through the model in one pass."""
        return self.rows * self.strategy.checked


PLAIN = Strategy(None, TreeShape(depth=0, width=1, nodes=1), checked=1)
NGRAM = Strategy("ngram", TreeShape(depth=3, width=1, nodes=4), checked=4)
CHAIN = NGRAM._replace(drafter="eagle")
SHARED_CHAIN = CHAIN._replace(checked=2)
TREE = Strategy("eagle", TreeShape(depth=7, width=3, nodes=8), checked=8)
SHARED_TREE = Strategy("eagle", TreeShape(depth=5, width=2, nodes=8), checked=4)
SMALL_TREE = SHARED_TREE._replace(checked=8)
WIDE_TREE = Strategy("eagle", TreeShape(depth=8, width=4, nodes=16), checked=16)
LARGE_TREE = Strategy("eagle", TreeShape(depth=9, width=4, nodes=32), checked=32)

WITH_NGRAMS = (
    NGRAM._replace(checked=1),  # It only fills the padding.
    NGRAM._replace(checked=2),
    SHARED_TREE._replace(drafter="ngram"),
    WIDE_TREE._replace(drafter="ngram"),
)
WITH_EAGLE = (SHARED_CHAIN, CHAIN, SHARED_TREE, SMALL_TREE, TREE, WIDE_TREE, LARGE_TREE)
