"""The trainer's forward pass: each token's log-probability, in memory that is linear in a row."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jdelta.models import sharding
from jdelta.models.attention import PackedAttention
from jdelta.models.layers import Decoder, linear
from jdelta.models.spec import ModelConfig, Params
from jdelta.pallas import packed_reference
from jdelta.rl.grpo.batch import Batch

# The most that one device holds at once.
LOGITS = 1 << 29
LOGITS_ON_CPU = 1 << 26

# The rest of a layer is as large again, and is computed anew faster than it is stored.
_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(packed_reference.RESULTS),
)


class Scores(NamedTuple):
    """Each is float32[rows, size]."""

    logprobs: jax.Array  # Of the targets.
    entropy: jax.Array


@dataclasses.dataclass(frozen=True)
class Scorer:
    """All that a forward pass depends on, beside its params and its batch."""

    config: ModelConfig
    attention: PackedAttention
    temperature: float
    remat: bool

    def __call__(self, params: Params, batch: Batch) -> Scores:
        model = Decoder(self.config, params)
        attend = functools.partial(self.attention, ends=batch.ends)
        kept = None if self.remat else _PRODUCTS
        features = model.features(batch.tokens, batch.positions, attend, kept)
        # In its own row each device needs all of the head. So that is gathered once, and its
        # gradient is summed over devices once, outside the loop over the row.
        mesh = self.attention.mesh
        by_row = PartitionSpec("fsdp")
        head = model.head_weight.astype(self.attention.dtype)
        return jax.shard_map(
            self._score_row,
            mesh=mesh,
            axis_names={"fsdp"},
            in_specs=(PartitionSpec(), by_row, by_row),
            out_specs=by_row,
            check_vma=False,
        )(
            head,
            jax.lax.with_sharding_constraint(features, NamedSharding(mesh, by_row)),
            batch.targets,
        )

    def _score_row(self, head: jax.Array, features: jax.Array, targets: jax.Array) -> Scores:
        wide_head = head.astype(jnp.float32)  # So that its gradient is summed in float32.

        def score(part: tuple[jax.Array, jax.Array]) -> Scores:
            logits = linear(part[0], wide_head.astype(head.dtype)) / self.temperature
            log_total = jax.nn.logsumexp(logits, -1)
            # A sum over a mask fuses both ways, where a lookup's gradient is a whole new array.
            is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2) == part[1][..., None]
            chosen = logits.sum(-1, where=is_target)
            logprobs = logits - log_total[..., None]
            entropy = -(jnp.exp(logprobs) * logprobs).sum(-1)
            return Scores(chosen - log_total, jax.lax.stop_gradient(entropy))

        size = targets.shape[1]
        most = LOGITS_ON_CPU if sharding.is_on_cpu(self.attention.mesh) else LOGITS
        fewest = -(-size * self.config.vocab_size // most)
        count = next(n for n in range(min(fewest, size), size + 1) if size % n == 0)
        if count == 1:
            return score((features, targets))
        parts = features.reshape(count, 1, size // count, -1), targets.reshape(count, 1, -1)
        scores = jax.lax.map(jax.checkpoint(score, prevent_cse=False), parts)
        return jax.tree.map(lambda x: x.reshape(1, size), scores)
