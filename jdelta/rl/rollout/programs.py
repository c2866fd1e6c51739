"""What the prefill and decode programs share: their fixed parts, and one pass of the policy."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter.drafting import Drafting
from jdelta.drafter.eagle import Eagle
from jdelta.models import layout, paged
from jdelta.models.attention import KV
from jdelta.models.decoder import Decoder, Params
from jdelta.pallas.paged_reference import Sight
from jdelta.rl.rollout.cache import Geometry, Pool
from jdelta.rl.rollout.pages import SPARE
from jdelta.rl.rollout.requests import Recording


class Setup(NamedTuple):
    """All that a program is compiled for, beside its arrays' shapes."""

    geometry: Geometry
    attention: paged.Attention
    recording: Recording | None

    def replicated(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, layout.everywhere(self.geometry.mesh))


class Weights(NamedTuple):
    policy: Params
    eagle: Eagle | None


@dataclasses.dataclass
class Pass:
    """New tokens for some rows, while a program is traced. It updates `pool` as it goes."""

    setup: Setup
    weights: Weights
    pool: Pool
    table: jax.Array  # int32[rows, most pages]
    lengths: jax.Array  # int32[rows]: tokens in the pages.

    @functools.cached_property
    def policy(self) -> Decoder:
        return Decoder(self.setup.geometry.policy, self.weights.policy)

    @functools.cached_property
    def drafting(self) -> Drafting:
        assert self.weights.eagle is not None
        assert self.pool.drafted is not None
        return Drafting(
            eagle=self.weights.eagle,
            policy=self.policy,
            attention=self.setup.attention,
            pages=self.pool.drafted,
            table=self.table,
            lengths=self.lengths,
        )

    def run(self, tokens: jax.Array, visible: jax.Array) -> tuple[list[jax.Array], list[KV]]:
        """Stores the tokens' keys and values after those in the pages, and attends to both.

        Args:
            tokens: int[rows, new]
            visible: bool[rows, new, new]: each token's ancestors and itself.

        Returns:
            What `Decoder.decode` does.
        """
        sight = Sight(self.table, self.lengths, paged.pack_masks(visible))
        written = []

        def attend(pages: KV, queries: jax.Array, new: KV) -> jax.Array:
            written.append(paged.write(pages, self.table, self.lengths, new))
            return self.setup.attention(queries, written[-1], sight, tokens.shape[1])

        positions = self.lengths[:, None] + visible.sum(-1) - 1
        attends = [functools.partial(attend, pages) for pages in self.pool.layers]
        found = self.policy.decode(tokens, positions, attends)
        self.pool = self.pool._replace(layers=written)
        return found

    def rewrite(self, entries: list[KV]) -> None:
        """Replaces the first of the keys and values that `run` stored."""
        layers = [
            paged.write(pages, self.table, self.lengths, new)
            for pages, new in zip(self.pool.layers, entries, strict=True)
        ]
        self.pool = self.pool._replace(layers=layers)

    def last_feature(self) -> jax.Array:
        """The drafter's, for the last position in the pages: float32[rows, 1, width]."""
        return self.pool.features[self._page_before(self.lengths)][:, None]

    def tell_drafter(self, states: list[jax.Array], tokens: jax.Array, ends: jax.Array) -> None:
        """Gives the EAGLE drafter, if there is one, its entries for the new positions.

        Args:
            states: The policy's there.
            tokens: Those that follow them.
            ends: How many of them the row will next draft after, or 0 if it is not to draft yet.
        """
        if self.weights.eagle is None:
            return
        taps = self.weights.eagle.design.taps(self.policy.config)
        features = self.drafting.remember(side_by_side(states, taps), tokens)
        last = features[jnp.arange(len(ends)), jnp.maximum(ends - 1, 0)]
        page = jnp.where(ends > 0, self._page_before(self.lengths + ends), SPARE)
        self.pool = self.pool._replace(
            drafted=self.drafting.pages,
            features=self.pool.features.at[page].set(last),
        )

    def _page_before(self, lengths: jax.Array) -> jax.Array:
        column = jnp.maximum(lengths - 1, 0) // self.setup.geometry.page_size
        return self.table[jnp.arange(len(lengths)), column]


def side_by_side(states: list[jax.Array], taps: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate([states[tap] for tap in taps], -1)
