"""Growing a tree of draft tokens, from n-grams and from EAGLE, and accepting a path through it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter.eagle import WINDOW, Eagle
from jdelta.drafter.ngrams import EVIDENCE, NO_TOKEN, Ngrams
from jdelta.models import sampling
from jdelta.models.attention import KV, PagedAttention, write_pages
from jdelta.models.decoder import Decoder
from jdelta.models.layers import Attend
from jdelta.models.sampling import SamplingMetadata
from jdelta.pallas.paged_reference import MOST_NEW, PagedMask

# A drafter hedges where it does not know the policy's distribution, so it matches the policy's
# token more often if its logits count for a little more than the noise does.
_BOLDNESS = 1.15
# Its noisy scores say less about which token wins than the policy's would, but far more than its
# probabilities do. This sharpness turns them into chances, for ranking a tree's nodes.
_SHARPNESS = 0.8
# Before its evidence, the log-odds of an n-gram's guess about which EAGLE says nothing.
_UNRATED = -2.5
_CHILDREN = 4  # Of each node that grows, except in a chain.


class TreeShape(NamedTuple):
    """A draft's shape: `width` nodes grow at each of `depth` levels, and the best `nodes` stay."""

    depth: int
    width: int
    nodes: int  # With the root.

    @property
    def is_chain(self) -> bool:
        return self.width == 1 and self.nodes == self.depth + 1

    @property
    def candidates(self) -> int:
        """The children of each level's nodes, together."""
        return 1 if self.is_chain else _CHILDREN * self.width


class Tree(NamedTuple):
    """A draft for each row. Node 0, its own parent, is the last token that was sampled."""

    tokens: jax.Array  # int[batch, nodes]
    parents: jax.Array  # int[batch, nodes]
    scores: jax.Array  # float32[batch, nodes]: the log of the chance that each is accepted.

    def ancestors(self, depth: int) -> jax.Array:
        """Returns bool[batch, nodes, nodes]: each node's path from the root, itself included."""
        nodes = jnp.arange(self.tokens.shape[1])
        at = jnp.broadcast_to(nodes, self.parents.shape)
        on_path = at[:, :, None] == nodes[None, None]
        for _ in range(depth):
            at = take(self.parents, at)
            on_path |= at[:, :, None] == nodes[None, None]
        return on_path


def root_only(tokens: jax.Array) -> Tree:
    """Returns trees with no drafts, for roots of int[batch, 1]."""
    return Tree(tokens, jnp.zeros_like(tokens), jnp.zeros(tokens.shape, jnp.float32))


def accept(
    tree: Tree, ancestors: jax.Array, sampled: jax.Array, depth: int
) -> tuple[jax.Array, jax.Array]:
    """Finds the longest path on which each token is what the policy `sampled` at its parent.

    Returns its nodes, int[batch, depth + 1], and how many of those count, which is at least one.
    """
    right = (tree.tokens == take(sampled, tree.parents)).at[:, 0].set(True)
    sizes = ancestors.sum(-1)
    best = jnp.where((right[:, None] | ~ancestors).all(-1), sizes, 0).argmax(-1)[:, None]
    at_level = sizes[:, None] == jnp.arange(1, depth + 2)[None, :, None]
    return (at_level & take(ancestors, best)).argmax(-1), take(sizes, best)[:, 0]


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `x[b, index[b, i]]` for each row `b`."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, index)


@dataclasses.dataclass
class EagleProposer:
    """A drafter at work on some rows, while one step is traced. It updates `pages` as it goes."""

    eagle: Eagle
    policy: Decoder
    attention: PagedAttention
    pages: KV
    table: jax.Array  # int32[rows, most pages]
    lengths: jax.Array  # int32[rows]: the position of each row's root, and its entries so far.

    def remember(self, states: jax.Array, tokens: jax.Array) -> jax.Array:
        """Stores entries from `lengths` on, and returns their features.

        An entry's keys and values need no attention, so this costs two products. It is done at
        every step, and drafting can then start at any step.

        Args:
            states: [rows, count, taps x hidden_size], the policy's at those positions.
            tokens: int[rows, count], which followed them.
        """
        features = self.eagle.fuse(states)
        positions = self.lengths[:, None] + jnp.arange(tokens.shape[1])[None]
        embeddings = self.policy.embeddings(tokens)
        _, new = self.eagle(
            embeddings, features, positions, lambda queries, _: queries, self.policy.matmuls
        )
        self.pages = write_pages(self.pages, self.table, self.lengths, new)
        return features

    def start(self, root: jax.Array, feature: jax.Array) -> jax.Array:
        """Returns the output for the root, int[rows, 1], whose entry is the last one stored.

        `feature`, float32[rows, 1, hidden_size], is that of the position before it.
        """
        table, lengths = self._window()
        mask = PagedMask(table, jnp.maximum(lengths - 1, 0), jnp.ones(root.shape, jnp.int32))

        def attend(queries: jax.Array, new: KV) -> jax.Array:
            return self.attention(queries, self.pages, mask, 1)

        return self._run(root, feature, self.lengths - 1, attend)

    def advance(
        self, tokens: jax.Array, features: jax.Array, masks: jax.Array, level: jax.Array, span: int
    ) -> jax.Array:
        """Stores the entries of one level's tokens, int[rows, width], and returns their outputs.

        Args:
            features: Their parents' outputs.
            masks: int32[rows, width]: a bit for each drafted entry that a token sees.
            level: How many levels have been stored before.
            span: The entries of all levels.
        """
        table, lengths = self._window()

        def attend(queries: jax.Array, new: KV) -> jax.Array:
            self.pages = write_pages(self.pages, table, lengths + level * tokens.shape[1], new)
            return self.attention(queries, self.pages, PagedMask(table, lengths, masks), span)

        return self._run(tokens, features, self.lengths + level, attend)

    def _run(
        self, tokens: jax.Array, features: jax.Array, positions: jax.Array, attend: Attend
    ) -> jax.Array:
        embeddings = self.policy.embeddings(jnp.maximum(tokens, 0))
        return self.eagle(embeddings, features, positions[:, None], attend, self.policy.matmuls)[0]

    def _window(self) -> tuple[jax.Array, jax.Array]:
        """Returns the table and the lengths, without the pages that are too far back."""
        page_size = self.pages.keys.shape[2]
        skipped = jnp.maximum(self.lengths - WINDOW + page_size - 1, 0) // page_size
        columns = skipped[:, None] + jnp.arange((WINDOW + MOST_NEW) // page_size + 1)[None]
        table = jnp.take_along_axis(self.table, columns, axis=1, mode="clip")
        return table, self.lengths - skipped * page_size


class _Level(NamedTuple):
    """The `width` nodes of each row that grew last, and their children."""

    nodes: jax.Array  # int32[rows, width]: their places among all candidates.
    contexts: jax.Array  # int32[rows, width, CONTEXT]: the tokens that end with each.
    masks: jax.Array  # int32[rows, width]: see `EagleProposer.advance`.
    outputs: Any  # EAGLE's, float32[rows, width, hidden_size], or None.
    tokens: jax.Array  # int32[rows, width x children]
    scores: jax.Array  # float32, the same.


@dataclasses.dataclass
class Proposer:
    """Drafts for some rows, with the very noise that the policy will sample with.

    N-grams and EAGLE grow one tree: a match raises the logit that EAGLE gives its token.
    """

    ngrams: Ngrams
    keys: jax.Array  # uint32[rows, 2]
    settings: SamplingMetadata
    lengths: jax.Array  # int32[rows]: the position of each row's root.
    eagle: EagleProposer | None = None
    head: Any = None  # `Eagle.head`

    def grow(self, recent: jax.Array, feature: Any, shape: TreeShape) -> Tree:
        """Returns each row's likeliest nodes, in order of their chances.

        Args:
            recent: int32[rows, CONTEXT]: the tokens that end with the root.
            feature: For `EagleProposer.start`.
        """
        root, width = root_only(recent[:, -1:]), shape.width
        count, children = shape.candidates, shape.candidates // width

        output = self.eagle.start(root.tokens, feature) if self.eagle else None
        itself = root.parents, recent[:, None], root.parents, output
        found = self._children(recent[:, None], output, root.scores, 0, count)
        first = _Level._make([*jax.tree.map(lambda x: x.repeat(width, axis=1), itself), *found])

        def deepen(carry: tuple[_Level, Any], depth: jax.Array) -> tuple[Any, Any]:
            above, pages = carry
            scores, best = jax.lax.top_k(above.scores, width)
            tokens, parents = take(above.tokens, best), best // children
            contexts = jnp.concatenate(
                [take(above.contexts, parents)[..., 1:], tokens[..., None]], 2
            )
            own_bits = 1 << depth * width + jnp.arange(width, dtype=jnp.int32)
            masks, outputs = take(above.masks, parents) | own_bits[None], None
            if self.eagle:
                eagle = dataclasses.replace(self.eagle, pages=pages)
                span = (shape.depth - 1) * width
                outputs = eagle.advance(tokens, take(above.outputs, parents), masks, depth, span)
                pages = eagle.pages
            found = self._children(contexts, outputs, scores, depth + 1, children)
            level = _Level(1 + depth * count + best, contexts, masks, outputs, *found)
            return (level, pages), candidates(level)

        def candidates(level: _Level) -> Tree:
            return Tree(level.tokens, level.nodes.repeat(children, axis=1), level.scores)

        parts = [root, candidates(first)]
        if shape.depth > 1:
            depths = jnp.arange(shape.depth - 1, dtype=jnp.int32)
            carry = first, self.eagle.pages if self.eagle else None
            pages: Any
            (_, pages), deeper = jax.lax.scan(deepen, carry, depths)
            parts.append(jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(len(recent), -1), deeper))
            if self.eagle:
                self.eagle.pages = pages
        return _likeliest(jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts), shape.nodes)

    def _children(
        self, contexts: jax.Array, outputs: Any, scores: jax.Array, depth: Any, count: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the tokens and scores of each node's best children: [rows, nodes x count]."""
        ids, logits = self._logits(self.ngrams.look_up(contexts), outputs, count)
        noise = sampling.gumbel(self.keys, self.lengths[:, None] + depth + 1, ids)
        # A guess of no token stands for all others, whose noise is not known.
        noise = jnp.where(ids == NO_TOKEN, 0, self.settings.noise * noise)
        chances = jax.nn.log_softmax(_SHARPNESS * (_BOLDNESS * logits + noise))
        top, index = jax.lax.top_k(jnp.where(ids == NO_TOKEN, -jnp.inf, chances), count)
        top = jnp.minimum(jnp.nan_to_num(top, nan=-jnp.inf, neginf=-jnp.inf), 0) + scores[..., None]
        tokens = jnp.where(top > -jnp.inf, jnp.take_along_axis(ids, index, -1), NO_TOKEN)
        return tokens.reshape(len(ids), -1), top.reshape(len(ids), -1)

    def _logits(self, guesses: jax.Array, outputs: Any, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns at least `count` candidates for each node, and their logits: [rows, nodes, ids].

        They are EAGLE's vocabulary, and then those of the n-grams' `guesses` that it lacks.
        """
        if self.eagle:
            drafter = self.eagle.eagle
            known = drafter.vocab[None, None]
            logits = drafter.logits(outputs, self.head) / self.settings.temperature
            logits = jax.nn.log_softmax(logits)
        else:
            known = jnp.full((1, 1, count), NO_TOKEN, jnp.int32)
            logits = jnp.full((*guesses.shape[:2], count), -jnp.log(count), jnp.float32)
        is_earlier = jnp.tri(len(EVIDENCE), k=-1, dtype=bool)[None, None]
        is_listed = (
            (guesses == NO_TOKEN)
            | (guesses[..., None] == known[:, :, None]).any(-1)
            | (is_earlier & (guesses[..., None] == guesses[:, :, None])).any(-1)
        )
        ids = jnp.concatenate([jnp.broadcast_to(known, logits.shape), guesses], -1)
        logits = jnp.concatenate([logits, jnp.where(is_listed, -jnp.inf, _UNRATED)], -1)
        for order, evidence in enumerate(EVIDENCE):
            logits += jnp.where((ids == guesses[..., order, None]) & (ids != NO_TOKEN), evidence, 0)
        return ids, logits


def _likeliest(candidates: Tree, nodes: int) -> Tree:
    """Keeps the best nodes. No child outscores its parent, and ties go to the earlier."""
    scores, kept = jax.lax.top_k(candidates.scores, nodes)
    parents = (take(candidates.parents, kept)[:, :, None] == kept[:, None]).argmax(-1)
    return Tree(take(candidates.tokens, kept), parents, scores)
