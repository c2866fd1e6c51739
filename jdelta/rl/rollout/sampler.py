"""The rollout sampler."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jdelta.delta import trees
from jdelta.delta.trees import PyTree
from jdelta.drafter import files
from jdelta.drafter.eagle import Eagle, Shape
from jdelta.drafter.ngram import Ngrams
from jdelta.errors import UsageError
from jdelta.models import layout, sampling
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.rl import compilation
from jdelta.rl.rollout import prompts as prompting
from jdelta.rl.rollout.engine import Engine, Row, Switch
from jdelta.rl.rollout.prompts import Prompt
from jdelta.rl.rollout.steps import Strategy
from jdelta.rl.rollout.tuner import Tuner
from jdelta.sync import arguments
from jdelta.sync.specs import Url
from jdelta.sync.subscriber import Subscriber, SyncReport

NGRAM = Strategy("ngram", Shape(depth=3, width=1, nodes=4))
CHAIN = Strategy("eagle", Shape(depth=3, width=1, nodes=4))
TREE = Strategy("eagle", Shape(depth=5, width=2, nodes=8))
# An accelerator checks many tokens in the time of one, so there a large tree pays.
LARGE_TREE = Strategy("eagle", Shape(depth=8, width=4, nodes=32))


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """With the EOS token, if one ended it."""
    logprobs: list[float]
    """After temperature and before top-k and top-p, as the trainer computes them."""
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int]
    version: int | None
    """Of the stream, if the weights came from one."""
    steps: int
    """Passes of the model that it took. Speculation makes that fewer than the tokens."""
    hidden_states: np.ndarray | None = dataclasses.field(repr=False, compare=False)
    """If asked for: [tokens, width] after the final norm, for the prompt and all but the last."""


class Sampler:
    """Samples from a Llama, Qwen2 or Qwen3 model. Make one with `from_pretrained`."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: np.dtype, mesh: Mesh, max_batch: int, speculate_at: int
    ) -> None:
        self._checkpoint, self._dtype, self._mesh = checkpoint, dtype, mesh
        self._max_batch, self._speculate_at = max_batch, speculate_at
        self._like = layout.abstract(checkpoint.config, dtype, mesh, stacked=False)
        self._params: Params | None = None
        self._subscriber: Subscriber | None = None
        self._following = False
        self._set_drafter(None)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        dtype: DTypeLike = "bfloat16",
        drafter: str | os.PathLike[str] | None = None,
        stream: Url | Sequence[Url] | None = None,
        mesh: tuple[int, int] = (1, 1),
        max_batch: int = 64,
        speculate_at: int = 32,
    ) -> Self:
        """
        Args:
            model: A name on the Hugging Face Hub, or a folder.
            dtype: Of the weights and their products.
            drafter: "ngram", or the folder of an EAGLE drafter, which gets n-grams beside it.
            stream: What `sync` follows, with Hugging Face names and shapes. The model's own
                weights are read only if `generate` comes before the first `sync`.
            mesh: How many ways to cut the weights: (FSDP, tensor-parallel).
            max_batch: The most sequences to decode at once. The others wait.
            speculate_at: The drafter is used only with this many live sequences or fewer.
        """
        if max_batch < 1:
            raise UsageError(f"max_batch must be at least 1, not {max_batch}")
        compilation.cache_on_disk()
        checkpoint, devices = Checkpoint(model), layout.make_mesh(*mesh, last=True)
        self = cls(
            checkpoint, np.dtype(arguments.float_dtype(dtype)), devices, max_batch, speculate_at
        )
        if drafter is not None:
            self._set_drafter(
                "ngram" if drafter == "ngram" else files.load(drafter, checkpoint.config)[0]
            )
        if stream is None:
            self._weights()
        else:
            convert = functools.partial(_from_stream, checkpoint.config, self._dtype)
            self._subscriber = Subscriber(stream, like=self._like, convert=convert)
        return self

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Takes the stream's newest weights, or exactly `version`. See `Subscriber.sync`."""
        if self._subscriber is None:
            raise UsageError("this sampler has no stream; pass stream= to from_pretrained")
        report = self._subscriber.sync(version, timeout)
        self._params, self._following = None, True
        return report

    def set_params(self, params: PyTree) -> None:
        """Takes a copy of a tree of weights with Hugging Face names and shapes."""
        config, tensors = self._checkpoint.config, trees.arrays(trees.flatten(params))
        layout.check_shapes(
            {n: x.shape for n, x in tensors.items()}, layout.hf_shapes(config), "params"
        )
        self._params = layout.load(config, tensors, self._dtype, self._mesh, stacked=False)
        self._following = False

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        *,
        n: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        request_ids: Sequence[int] | None = None,
        eos_token_ids: Iterable[int] | None = None,
        hidden_states: bool = False,
    ) -> list[Completion]:
        """Returns `n` completions for the first prompt, then `n` for the second, and so on.

        A prompt is a string, a list of chat messages, or token ids. Temperature 0 is greedy.

        A completion depends only on the weights, the settings, `seed`, its prompt's request id
        (by default the prompt's index) and its own index among the `n`: not on the rest of the
        batch, and not on the drafter. `seed=None` draws a fresh seed.
        """
        checkpoint, config = self._checkpoint, self._checkpoint.config
        if min(n, max_new_tokens) < 1:
            raise UsageError(
                f"n and max_new_tokens must be at least 1, not {n} and {max_new_tokens}"
            )
        how = sampling.settings(temperature, top_k, top_p, config.vocab)
        encoded = [
            prompting.encode(checkpoint, p, f"prompt {i}")
            for i, p in enumerate(prompting.as_list(prompts))
        ]
        requests = range(len(encoded)) if request_ids is None else request_ids
        if len(requests) != len(encoded):
            raise UsageError(f"there are {len(requests)} request ids for {len(encoded)} prompts")
        seed = secrets.randbits(64) if seed is None else seed
        rows = [
            Row(
                ids,
                sampling.sequence_key(int(seed), int(request), i),
                min(len(ids) + max_new_tokens, config.context),
                list(ids),
            )
            for ids, request in zip(encoded, requests, strict=True)
            for i in range(n)
        ]
        engine = Engine(
            config=config,
            mesh=self._mesh,
            params=self._weights(),
            how=how,
            eos=checkpoint.eos_ids if eos_token_ids is None else frozenset(eos_token_ids),
            max_rows=self._max_batch,
            keep_features=hidden_states,
            switch=self._switch,
            eagle=self._eagle,
            ngrams=self._ngrams,
            compiled=self._compiled,
        )
        with jax.set_mesh(None):
            engine.run(rows)
        return list(map(self._completion, rows))

    def _completion(self, row: Row) -> Completion:
        ids = row.tokens[len(row.prompt) :]
        return Completion(
            text=prompting.decode(self._checkpoint, ids),
            token_ids=ids,
            logprobs=row.logprobs,
            finish_reason="stop" if row.stopped else "length",
            prompt_ids=list(row.prompt),
            version=self._subscriber.version if self._subscriber and self._following else None,
            steps=row.steps,
            hidden_states=row.features,
        )

    def _weights(self) -> Params:
        if self._subscriber and self._following:
            return self._subscriber.params
        if self._params is None:
            self._params = self._checkpoint.params(self._dtype, self._mesh, stacked=False)
        return self._params

    def _set_drafter(self, drafter: Eagle | Literal["ngram"] | None) -> None:
        self._eagle: Eagle | None = None
        self._ngrams = Ngrams() if drafter else None
        self._compiled: set[Any] = set()
        strategies = [NGRAM] if drafter else []
        if isinstance(drafter, Eagle):
            params = jax.tree.map(lambda x: x.astype(self._dtype), drafter.params)
            everywhere = NamedSharding(self._mesh, PartitionSpec())
            self._eagle = jax.device_put(dataclasses.replace(drafter, params=params), everywhere)
            on_cpu = self._mesh.devices.flat[0].platform == "cpu"
            shapes = [CHAIN, TREE] if on_cpu else [TREE, LARGE_TREE, CHAIN]
            strategies = [s for s in shapes if s.shape.width <= len(drafter.vocab)] + strategies
        self._switch: Switch = Tuner(strategies, self._speculate_at)


def _from_stream(config: Config, dtype: np.dtype, tensors: dict[str, jax.Array]) -> Params:
    layout.check_shapes(
        {n: x.shape for n, x in tensors.items()}, layout.hf_shapes(config), "the stream"
    )
    return layout.from_hf(config, tensors, stacked=False, finish=lambda x, _: x.astype(dtype))
