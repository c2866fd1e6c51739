"""The weights being trained, their optimiser, and one step of it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.models import lora, sharding, spec
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.models.spec import Params
from jdelta.rl.grpo import master
from jdelta.rl.grpo.batch import Batch, Place, Shapes, collate
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.loss import Sums
from jdelta.rl.grpo.objective import Objective


class State(NamedTuple):
    """What is trained, in float32, and Adam's count and moments."""

    params: Params
    count: Any
    mu: Params
    nu: Params


class Update(NamedTuple):
    sums: Sums
    grad_norm: float


class Programs:
    """A step's compiled functions, for states that are sharded as `like` is."""

    def __init__(self, objective: Objective, like: State) -> None:
        shardings = jax.tree.map(lambda x: x.sharding, like)
        everywhere = shardings.count
        self.by_row = NamedSharding(everywhere.mesh, PartitionSpec("fsdp"))
        results = shardings.params, everywhere, self.by_row
        # It is given its last result, only so that it writes over it.
        self.published = jax.jit(
            lambda params, _: objective.published(params),
            out_shardings=shardings.params,
            donate_argnums=1,
            keep_unused=True,
        )
        self.gradient = jax.jit(objective.gradient, out_shardings=results)
        self.reference = jax.jit(objective.reference, out_shardings=self.by_row)
        self.add = jax.jit(optax.tree.add, out_shardings=shardings.params, donate_argnums=0)
        self.norm = jax.jit(optax.tree.norm, out_shardings=everywhere)
        self.gather = jax.jit(lambda x: x, out_shardings=everywhere)
        adamw = functools.partial(_adamw, objective.args)
        self.apply = jax.jit(adamw, out_shardings=shardings, donate_argnums=0)


class Learner:
    """Takes one or more steps on each round of episodes. On many hosts, all make the same calls."""

    def __init__(
        self,
        checkpoint: HFCheckpoint,
        args: GRPOConfig,
        shapes: Shapes,
        adapter: Lora | None = None,
    ) -> None:
        self._args = args
        self._shapes = shapes
        self._config = checkpoint.config
        self._adapter = adapter
        objective = Objective.on(shapes.mesh, checkpoint.config, args, adapter)
        self._frozen = None
        if adapter or args.beta:
            values = checkpoint.params(args.dtype, shapes.mesh, stacked=True)
            self._frozen = jax.tree.map(lambda x: x.astype(objective.dtype), values)
        self.state = _first_state(checkpoint, args, shapes.mesh, adapter)
        self.programs = Programs(objective, self.state)
        self._published: Params | None = None
        self._episodes: Sequence[Episode] = []
        self._places: list[Place] = []
        self._batches: list[Batch] = []
        self._gradients: Params | None = None

    def check_finite(self, where: str) -> None:
        """Raises if any weight is NaN or infinite."""
        to_hf = functools.partial(spec.to_hf, self._config)
        if self._frozen:
            spec.check_finite(self._frozen, to_hf, "the model")
        if self._adapter:
            to_hf = functools.partial(lora.to_peft, self._config, self._adapter)
        spec.check_finite(self.state.params, to_hf, where)

    def begin(self, episodes: Sequence[Episode]) -> None:
        """Puts a round on the devices, with the starting model's log-probabilities."""
        batches, places = collate(episodes, self._shapes)
        batches = jax.tree.map(lambda x: sharding.put_copy(x, self.programs.by_row), batches)
        if self._args.beta:
            reference = functools.partial(self.programs.reference, self._frozen)
            batches = [batch._replace(reference=reference(batch)) for batch in batches]
        self._episodes = episodes
        self._places = places
        self._batches = batches

    def differentiate(self, step: int) -> Update:
        """All of a step that leaves the state as it is. Only a finite gradient can be applied."""
        self._published = self.programs.published(self.state.params, self._published)
        total = None
        sums = []
        scored = []
        key = jax.random.fold_in(jax.random.key(self._args.seed % 2**31), step)
        for batch, own_key in zip(
            self._batches, jax.random.split(key, len(self._batches)), strict=True
        ):
            gradients, found, old = self.programs.gradient(
                self._published, self._frozen, batch, own_key
            )
            total = gradients if total is None else self.programs.add(total, gradients)
            del gradients
            sums.append(jax.device_get(found))  # Running ahead would hold more gradients at once.
            scored.append(batch._replace(old=old))
        norm = float(self.programs.norm(total))
        self._gradients = total if np.isfinite(norm) else None
        self._batches = scored
        return Update(Sums(*np.array(sums, np.float64).sum(0)), norm)

    def apply(self, rate: float) -> None:
        """The old state is donated, so nothing may interrupt this."""
        self.state = self.programs.apply(self.state, self._gradients, np.float32(rate))
        self._gradients = None

    def episodes(self) -> list[Episode]:
        """The round's, with the `old` that its first step found."""
        olds = jax.device_get([self.programs.gather(batch.old) for batch in self._batches])
        return [
            episode._replace(old=olds[place.batch][place.row, place.tokens])
            for episode, place in zip(self._episodes, self._places, strict=True)
        ]


def _first_state(
    checkpoint: HFCheckpoint, args: GRPOConfig, mesh: Mesh, adapter: Lora | None
) -> State:
    replicated = functools.partial(sharding.put_copy, where=sharding.replicated_on(mesh))
    if adapter:
        params = jax.tree.map(replicated, lora.initial(checkpoint.config, adapter, args.seed))
    else:
        params = checkpoint.params("float32", mesh, stacked=True)
        if args.dtype == "bfloat16":
            params = master.dither(params, args.seed)
    mu, nu = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    return State(params, count=replicated(np.zeros((), np.int32)), mu=mu, nu=nu)


def _adamw(args: GRPOConfig, state: State, gradients: Params, rate: jax.Array) -> State:
    """The rate is a function of the step alone, so the state has no schedule in it."""
    if args.max_grad_norm:
        gradients, _ = optax.clip_by_global_norm(args.max_grad_norm).update(gradients, ())
    adam = optax.scale_by_adam(args.adam_beta1, args.adam_beta2, args.adam_epsilon)
    moments = optax.ScaleByAdamState(state.count, state.mu, state.nu)
    directions, moments = adam.update(gradients, moments)

    def moved(path: Any, x: jax.Array, direction: jax.Array) -> jax.Array:
        decay = 0 if path[-1].key.endswith(("norm", "bias")) else args.weight_decay
        return x - rate * (direction + decay * x)

    return State(jax.tree.map_with_path(moved, state.params, directions), *moments)
