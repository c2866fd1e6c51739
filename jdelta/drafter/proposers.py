"""Proposing draft tokens, as a tree with EAGLE or a chain with n-grams, and accepting a path.

The n-gram proposer guesses that what followed the last few tokens before will follow again. Its
memory is a hash table on the device, from a context to the token that followed it last. A new
context takes the slot of an old one, so the table never grows.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.drafter.eagle import WINDOW, Eagle
from jdelta.models import sampling
from jdelta.models.attention import KV, PagedAttention, pack_masks, write_pages
from jdelta.models.decoder import Decoder
from jdelta.models.sampling import SamplingMetadata, scramble
from jdelta.pallas.paged_reference import MOST_NEW, PagedMask

NO_TOKEN = -1  # Before a sequence's start, and for no guess.
_ORDERS = (2, 3, 4, 6)  # Lengths of an n-gram's context. The longest that is known decides.
NGRAM_CONTEXT = _ORDERS[-1]

# A drafter hedges where it does not know the policy's distribution, so it matches the policy's
# token more often if its logits count for a little more than the noise does.
_BOLDNESS = 1.15
# Its noisy scores say less about which token wins than the policy's would, but far more than its
# probabilities do. This sharpness turns them into chances, for ranking a tree's nodes.
_SHARPNESS = 0.8


class TreeShape(NamedTuple):
    """A draft's shape: `width` nodes grow at each of `depth` levels, and the best `nodes` stay."""

    depth: int
    width: int
    nodes: int  # With the root.


class Tree(NamedTuple):
    """A draft for each row. Node 0, its own parent, is the last token that was sampled."""

    tokens: jax.Array  # int[batch, nodes]
    parents: jax.Array  # int[batch, nodes]

    def ancestors(self, depth: int) -> jax.Array:
        """Returns bool[batch, nodes, nodes]: each node's path from the root, itself included."""
        nodes = jnp.arange(self.tokens.shape[1])
        at = jnp.broadcast_to(nodes, self.parents.shape)
        on_path = at[:, :, None] == nodes[None, None]
        for _ in range(depth):
            at = take(self.parents, at)
            on_path |= at[:, :, None] == nodes[None, None]
        return on_path


def chain(tokens: jax.Array) -> Tree:
    """Returns int[batch, nodes] tokens as a tree with no branches."""
    parents = jnp.maximum(jnp.arange(tokens.shape[1]) - 1, 0)
    return Tree(tokens, jnp.broadcast_to(parents, tokens.shape))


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

    def grow(
        self,
        root: jax.Array,  # int[rows, 1]
        feature: jax.Array,  # float32[rows, 1, hidden_size]: of the position before the root
        head: jax.Array,
        keys: jax.Array,
        settings: SamplingMetadata,
        shape: TreeShape,
    ) -> Tree:
        """Drafts a tree, ranking candidates with the very noise that the policy samples with."""
        rows, width, vocab = len(root), shape.width, self.eagle.vocab
        # All candidates so far, level by level:
        tokens = [root]
        scores = [jnp.zeros((rows, 1))]
        parents = [jnp.zeros_like(root)]
        # The candidates that are growing:
        frontier = parents[0]  # Indices into all candidates.
        frontier_scores = scores[0]
        visible = jnp.zeros((rows, 1, 0), bool)
        feature = self._pass(root, feature, visible)

        for level in range(shape.depth):
            noise = sampling.gumbel(keys, self.lengths[:, None] + level + 1, vocab)
            logits = self.eagle.logits(feature, head) / settings.temperature
            noisy = _BOLDNESS * logits + settings.noise * noise
            top, index = jax.lax.top_k(jax.nn.log_softmax(_SHARPNESS * noisy), width)
            first = sum(x.shape[1] for x in tokens)
            tokens.append(vocab[index].reshape(rows, -1))
            scores.append((frontier_scores[:, :, None] + top).reshape(rows, -1))
            parents.append(frontier.repeat(width, axis=1))
            if level + 1 < shape.depth:
                frontier_scores, best = jax.lax.top_k(scores[-1], width)
                frontier = first + best
                itself = jnp.broadcast_to(jnp.eye(width, dtype=bool), (rows, width, width))
                visible = jnp.concatenate([take(visible, best // width), itself], 2)
                feature = self._pass(take(tokens[-1], best), take(feature, best // width), visible)

        # No child outscores its parent, and ties go to the earlier, so what is kept is a tree.
        ranked = jnp.nan_to_num(jnp.concatenate(scores, 1), nan=-jnp.inf)
        _, kept = jax.lax.top_k(jnp.where(ranked < 0, ranked, 0), shape.nodes)
        parent = take(jnp.concatenate(parents, 1), kept)
        return Tree(
            tokens=take(jnp.concatenate(tokens, 1), kept),
            parents=(parent[:, :, None] == kept[:, None]).argmax(-1),
        )

    def _pass(self, tokens: jax.Array, features: jax.Array, visible: jax.Array) -> jax.Array:
        """Returns one level's outputs. `visible` says which drafted entries each token sees."""
        rows, width, span = visible.shape
        table, lengths = self._window()

        def attend(queries: jax.Array, new: KV) -> jax.Array:
            if not span:  # The root's entry is the last one stored.
                mask = PagedMask(table, jnp.maximum(lengths - 1, 0), jnp.ones((rows, 1), jnp.int32))
                return self.attention(queries, self.pages, mask, 1)
            self.pages = write_pages(self.pages, table, lengths + span - width, new)
            mask = PagedMask(table, lengths, pack_masks(visible))
            return self.attention(queries, self.pages, mask, span)

        positions = self.lengths[:, None] - 1 + span // width
        embeddings = self.policy.embeddings(tokens)
        return self.eagle(embeddings, features, positions, attend, self.policy.matmuls)[0]

    def _window(self) -> tuple[jax.Array, jax.Array]:
        """Returns the table and the lengths, without the pages that are too far back."""
        page_size = self.pages.keys.shape[2]
        skipped = jnp.maximum(self.lengths - WINDOW + page_size - 1, 0) // page_size
        columns = skipped[:, None] + jnp.arange((WINDOW + MOST_NEW) // page_size + 1)[None]
        table = jnp.take_along_axis(self.table, columns, axis=1, mode="clip")
        return table, self.lengths - skipped * page_size


def empty_ngrams(slots: int = 1 << 19) -> np.ndarray:
    """Returns an empty table, uint32[slots, 2]: a context's hash, and its token."""
    return np.zeros((slots, 2), np.uint32)


def learn_ngrams(table: jax.Array, tokens: jax.Array, counts: jax.Array) -> jax.Array:
    """Notes the first `counts` tokens after the context in int[rows, NGRAM_CONTEXT + new]."""
    new = tokens.shape[1] - NGRAM_CONTEXT
    contexts = jnp.stack([tokens[:, i : i + new] for i in range(NGRAM_CONTEXT)], -1)
    hashes = _hashes(contexts)  # [rows, new, orders]
    is_real = jnp.arange(new)[None] < counts[:, None]
    slots = jnp.where(is_real[..., None], hashes % len(table), len(table))
    following = jnp.broadcast_to(tokens[:, NGRAM_CONTEXT:, None].astype(jnp.uint32), hashes.shape)
    return table.at[slots].set(jnp.stack([hashes, following], -1), mode="drop")


def propose_ngrams(table: jax.Array, context: jax.Array, count: int) -> jax.Array:
    """Guesses int32[rows, count] tokens to follow int[rows, NGRAM_CONTEXT]."""
    guesses = []
    for _ in range(count):
        hashes = _hashes(context)
        entries = table[hashes % len(table)]
        guess = jnp.full(len(context), NO_TOKEN, jnp.int32)
        for order in range(len(_ORDERS)):
            is_known = entries[:, order, 0] == hashes[:, order]
            guess = jnp.where(is_known, entries[:, order, 1].astype(jnp.int32), guess)
        guesses.append(guess)
        context = jnp.concatenate([context[:, 1:], guess[:, None]], 1)
    return jnp.stack(guesses, 1)


def _hashes(contexts: jax.Array) -> jax.Array:
    """Hashes the last tokens of int[..., NGRAM_CONTEXT] at each order, into uint32[..., orders]."""
    running = jnp.ones(contexts.shape[:-1], jnp.uint32)
    hashes = []
    for order in range(1, NGRAM_CONTEXT + 1):
        running = scramble(scramble(running) + contexts[..., -order].astype(jnp.uint32))
        if order in _ORDERS:
            hashes.append(running)
    return jnp.stack(hashes, -1)
