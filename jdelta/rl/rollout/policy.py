"""The sampler's weights: the model's own, a tree that it was given, or a stream's."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.layout import trees
from jdelta.layout.trees import PyTree
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.rl import compilation
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.store.specs import Url
from jdelta.sync import arguments
from jdelta.sync.report import SyncReport
from jdelta.sync.subscriber import Subscriber


class Policy:
    """Takes the arguments of `Sampler.from_pretrained` that have the same names."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: DTypeLike = "bfloat16",
        mesh: tuple[int, int] = (1, 1),
        stream: Url | Sequence[Url] | None = None,
        store_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        compilation.cache_on_disk()
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.dtype = np.dtype(arguments.float_dtype(dtype))
        self.mesh = layout.make_mesh(*mesh, last=True)
        self.pulse = 0  # Grows with each sync and each pass, so that a hang can be told from work.
        self._subscriber: Subscriber | None = None
        self._source: Params | Subscriber | None = None
        if stream is None:
            self._source = self.params
        else:
            like = layout.abstract(self.config, self.dtype, self.mesh, stacked=False)
            convert = functools.partial(_from_stream, self.config, self.dtype)
            self._subscriber = Subscriber(
                stream, like=like, convert=convert, store_timeout=store_timeout
            )

    @property
    def params(self) -> Params:
        if self._source is None:
            self._source = self.checkpoint.params(self.dtype, self.mesh, stacked=False)
        return self._source.params if isinstance(self._source, Subscriber) else self._source

    @property
    def version(self) -> int | None:
        return self._source.version if isinstance(self._source, Subscriber) else None

    @property
    def subscriber(self) -> Subscriber:
        if self._subscriber is None:
            raise UsageError("this sampler has no stream; pass stream= to from_pretrained")
        return self._subscriber

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        report = self.subscriber.sync(version, timeout)
        self._source = self.subscriber
        self.pulse += 1
        return report

    def set_params(self, params: PyTree) -> None:
        tensors = trees.arrays(trees.flatten(params))
        layout.check_tensors(tensors, layout.hf_shapes(self.config), "params")
        self._source = layout.load(self.config, tensors, self.dtype, self.mesh, stacked=False)


def _from_stream(config: Config, dtype: np.dtype, tensors: dict[str, jax.Array]) -> Params:
    layout.check_tensors(tensors, layout.hf_shapes(config), "the stream")
    return layout.from_hf(config, tensors, stacked=False, finish=lambda x, _: x.astype(dtype))
