"""One pass of the model over the cache, of which both compiled programs are made."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter.eagle import Eagle
from jdelta.drafter.proposers import EagleProposer
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, KVCache
from jdelta.engine.platform import Platform
from jdelta.engine.recurrent import (
    KernelRecurrence,
    RecurrentStates,
    SegmentRecurrence,
    TreeRecurrence,
)
from jdelta.engine.request import Recording
from jdelta.engine.selection import SelectedRecurrence, Selection
from jdelta.models import sharding
from jdelta.models.attention import KV, PagedAttention, paged_mask, write_pages
from jdelta.models.decoder import Decoded, Decoder, Mixer, Routing
from jdelta.models.matmul import Matmuls
from jdelta.models.spec import Params


class ProgramSpec(NamedTuple):
    """The static argument of a program: all that it is compiled for, beside its arrays' shapes."""

    cache: CacheSpec
    attention: PagedAttention
    matmuls: Matmuls
    platform: Platform
    recording: Recording | None
    has_step_kernel: bool = False  # For Gated DeltaNet.

    def replicated(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, sharding.replicated_on(self.cache.mesh))


class Weights(NamedTuple):
    """The weights that a program reads."""

    policy: Params
    eagle: Eagle | None


@dataclasses.dataclass
class ForwardPass:
    """Runs the model on new tokens of some rows while a program is traced, updating `cache`."""

    spec: ProgramSpec
    weights: Weights
    cache: KVCache
    table: jax.Array  # int32[rows, groups, most pages]
    states: jax.Array  # int32[rows]: their recurrent states.
    lengths: jax.Array  # int32[rows]: tokens in the pages.

    @functools.cached_property
    def policy(self) -> Decoder:
        return Decoder(self.spec.cache.policy, self.weights.policy, self.spec.matmuls)

    @functools.cached_property
    def proposer(self) -> EagleProposer:
        assert self.weights.eagle is not None
        assert self.cache.drafted is not None
        return EagleProposer(
            eagle=self.weights.eagle,
            policy=self.policy,
            attention=self.spec.attention,
            pages=self.cache.drafted,
            table=self.table[:, 0],
            lengths=self.lengths,
        )

    def run(
        self,
        tokens: jax.Array,
        visible: jax.Array,
        routing: Routing,
        counts: jax.Array | None = None,
        selection: Selection = Selection(),  # noqa: B008
    ) -> Decoded:
        """Stores the tokens' keys and values after those in the pages, and attends to both.

        Recurrent states change only at `commit`.

        Args:
            tokens: int[rows, new]
            visible: bool[rows, new, new]: each token's ancestors and itself.
            counts: In a prefill, int32[rows]: the real tokens of each segment.
            selection: The tokens that the layers are run on. The results are for those.
        """
        groups, arrays = self.spec.cache.groups, list(self.cache.layers)
        masks = [
            paged_mask(self.table[:, group], self.lengths, visible, window)
            for group, window in enumerate(groups.windows)
        ]

        def attend(group: int, place: int, queries: jax.Array, new: KV) -> jax.Array:
            queries, new = selection.spread(queries, 3), KV(*(selection.spread(x, 2) for x in new))
            arrays[place] = write_pages(arrays[place], masks[group].table, self.lengths, new)
            mixed = self.spec.attention(queries, arrays[place], masks[group], tokens.shape[1])
            return selection.gather(mixed, 3)

        def recurrence(pool: RecurrentStates) -> TreeRecurrence:
            rows = pool, self.states, self.lengths, visible
            if counts is not None:
                return SegmentRecurrence(*rows, counts)
            if tokens.shape[1] == 1 and self.spec.has_step_kernel:
                return KernelRecurrence(*rows, self.spec.cache.mesh)
            return TreeRecurrence(*rows)

        self._recurrences = list(map(recurrence, self.cache.recurrent))
        recurrences = iter(self._recurrences)
        mixers: list[Mixer] = [
            SelectedRecurrence(next(recurrences), selection)
            if kind.delta_net
            else functools.partial(attend, *groups.places[layer])
            for layer, kind in enumerate(self.policy.config.kinds)
        ]
        positions = self.lengths[:, None] + visible.sum(-1) - 1
        gather = selection.gather
        routing = jax.tree.map(gather, routing)
        decoded = self.policy.decode(gather(tokens), gather(positions), mixers, routing)
        self.cache = self.cache._replace(layers=arrays)
        return decoded

    def rewrite(self, entries: list[KV]) -> None:
        """Replaces the first of the keys and values that `run` stored, given each layer's."""
        arrays = list(self.cache.layers)
        for layer, (group, place) in self.spec.cache.groups.places.items():
            arrays[place] = write_pages(
                arrays[place], self.table[:, group], self.lengths, entries[layer]
            )
        self.cache = self.cache._replace(layers=arrays)

    def commit(self, tokens: jax.Array) -> None:
        """Moves each row's recurrent state on to one of the tokens of `run`, int32[rows]."""
        self.cache = self.cache._replace(recurrent=[x.commit(tokens) for x in self._recurrences])

    def last_feature(self) -> jax.Array:
        """Returns the drafter's feature of the last cached position: float32[rows, 1, width]."""
        return self.cache.features[self._page_before(self.lengths)][:, None]

    def update_drafter(self, states: list[jax.Array], tokens: jax.Array, ends: jax.Array) -> None:
        """Gives the EAGLE drafter, if there is one, its entries for the new positions.

        Args:
            states: The policy's hidden states at those positions.
            tokens: int[rows, new]: the token that follows each.
            ends: int[rows]: how many of them the next draft follows, or 0 if none is due yet.
        """
        if self.weights.eagle is None:
            return
        taps = self.weights.eagle.config.taps(self.policy.config)
        features = self.proposer.remember(concat_taps(states, taps), tokens)
        last = features[jnp.arange(len(ends)), jnp.maximum(ends - 1, 0)]
        page = jnp.where(ends > 0, self._page_before(self.lengths + ends), SPARE_PAGE)
        features = self.cache.features.at[page].set(last)
        self.cache = self.cache._replace(drafted=self.proposer.pages, features=features)

    def _page_before(self, lengths: jax.Array) -> jax.Array:
        column = jnp.maximum(lengths - 1, 0) // self.spec.cache.page_size
        return self.table[jnp.arange(len(lengths)), 0, column]


def concat_taps(states: list[jax.Array], taps: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate([states[tap] for tap in taps], -1)
