"""`load`, and what a model's name may mean: a whole model, a LoRA adapter or a run's checkpoint."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xxhash
from etils import epath
from jax.typing import ArrayLike, DTypeLike

from jdelta.backends import words
from jdelta.errors import DigestError, FormatError, JdeltaError, UsageError
from jdelta.interop import hf
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.models import checks, lora, sharding, spec
from jdelta.models.attention import PackedAttention, packed_row_size
from jdelta.models.decoder import Decoder, Routing, score_rows
from jdelta.models.huggingface import (
    EMBEDDINGS,
    HEAD,
    HFCheckpoint,
    has_tokenizer,
    is_copy,
    load_tokenizer,
)
from jdelta.models.lora import Lora
from jdelta.models.matmul import Matmuls, linear
from jdelta.store import model_files
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import arguments
from jdelta.weights.delta import digest

# Version 1 has no `model`, and its `rollouts` are padded micro-batches. Version 2's have no
# `versions`, since all of their tokens were sampled. Version 3 has no digests, base or settings.
# Up to version 4, an episode has one advantage, rather than one for each token.
FORMAT = 5
SEAL = "digest"  # The key in `progress` for the digest of all its other fields.


@dataclasses.dataclass(frozen=True)
class _Source:
    """A model's files. They are static in its pytree, so two loads of one name must be equal."""

    name: tuple[str, str | None]  # With the revision.
    checkpoint: HFCheckpoint = dataclasses.field(compare=False)

    def __deepcopy__(self, memo: object) -> "_Source":
        return self


class Model(Decoder):
    """A language model, as a Flax NNX module. `load` makes one.

    Its methods take token ids, int[batch, length]. A token sees only those before it, so rows that
    are padded on the right, with any valid id, need no mask. Do not pad on the left.
    """

    def __init__(
        self, source: _Source, params: spec.Params, attention: PackedAttention, matmuls: Matmuls
    ) -> None:
        super().__init__(source.checkpoint.config, params, matmuls)
        self._source, self._attention = source, attention

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """Returns the logits for the token after each one, float32[batch, length, vocab_size]."""
        return _logits(self, self._checked(tokens))

    def logprobs(self, tokens: ArrayLike, temperature: float = 1.0) -> jax.Array:
        """Computes each token's log-probability, without ever holding all the logits.

        Args:
            tokens: int[batch, length].
            temperature: Divides the logits, as in sampling.

        Returns:
            float32[batch, length - 1], whose column `t` is for `tokens[:, t + 1]`.
        """
        if np.ndim(temperature):
            raise UsageError("temperature must be one number; logprobs needs no attention mask")
        if not isinstance(temperature, jax.core.Tracer) and not 0 < temperature < math.inf:
            raise UsageError(f"temperature must be above zero, not {temperature!r}")
        return _logprobs(self, self._checked(tokens), temperature)

    def to_hf(self) -> dict[str, jax.Array]:
        """Returns a copy of the weights with their Hugging Face names, as `set_params` takes them.

        `Publisher(url, convert=Model.to_hf)` publishes the model itself, and makes no such copy.
        """
        return spec.to_hf(self.config, self._params())

    @property
    def tokenizer(self) -> Any:
        """The model's Transformers tokenizer."""
        return self._source.checkpoint.tokenizer

    def files(self) -> contextlib.AbstractContextManager[pathlib.Path]:
        """Returns a context with a folder of config and tokenizer files, for a `Publisher`."""
        return self._source.checkpoint.files()

    def _checked(self, tokens: Any) -> Any:
        """Raises for ids that JAX would take in silence. Traced ones have no values to check."""
        try:
            tokens = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
        except ValueError:
            raise UsageError("the rows of tokens differ in length; pad them on the right") from None
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise UsageError(
                f"tokens must be int[batch, length], not {tokens.dtype}{list(tokens.shape)}"
            )
        vocab, context = self.config.vocab_size, self.config.max_position_embeddings
        if tokens.shape[1] > context:
            raise UsageError(f"rows of {tokens.shape[1]} tokens exceed the context of {context}")
        if not isinstance(tokens, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                least, most = int(tokens.min()), int(tokens.max())
            if least < 0 or most >= vocab:
                raise UsageError(f"token ids must be 0 to {vocab - 1}, and are {least} to {most}")
        return tokens

    def _params(self) -> spec.Params:
        layers = {name: getattr(self.layers, name)[...] for name in spec.stacks(self.config)}
        params = {name: getattr(self, name)[...] for name in spec.outer_weights(self.config)}
        return params | {"layers": layers}

    def _pack(self, tokens: jax.Array) -> jax.Array:
        """Lays a batch end to end, in one row for each device."""
        mesh = self._attention.mesh
        rows = mesh.shape["fsdp"]
        packed = jnp.pad(tokens, ((0, -len(tokens) % rows), (0, 0))).reshape(rows, -1)
        used = packed.shape[1]
        return jnp.pad(packed, ((0, 0), (0, packed_row_size(used, mesh) - used)))

    def _packed_features(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the features of the packed rows, and the head in the dtype of the products."""
        packed, length, dtype = self._pack(tokens), tokens.shape[1], self._attention.dtype
        size = packed.shape[1]
        sequence, positions = jnp.divmod(jax.lax.broadcasted_iota("int32", packed.shape, 1), length)
        ends = jnp.minimum((sequence + 1) * length, size)
        # The tables stay wide, or a common token's gradients would be summed in bf16.
        params = self._params()
        layers = jax.tree.map(lambda x: x.astype(dtype), params["layers"])
        decoder = Decoder(self.config, {**params, "layers": layers}, self.matmuls)
        features, _ = decoder.packed_features(self._attention, packed, positions, ends, Routing())
        return features, decoder.head_weight.astype(dtype)


def _unpack(packed: jax.Array, batch: int, length: int) -> jax.Array:
    used = -(-batch // len(packed)) * length
    return packed[:, :used].reshape(-1, length, *packed.shape[2:])[:batch]


@jax.jit
def _logits(model: Model, tokens: jax.Array) -> jax.Array:
    features, head = model._packed_features(tokens)
    return linear(_unpack(features, *tokens.shape), head)


@jax.jit
def _logprobs(model: Model, tokens: jax.Array, temperature: float) -> jax.Array:
    features, head = model._packed_features(tokens)
    targets = model._pack(jnp.roll(tokens, -1, axis=1)).astype(jnp.int32)
    logprobs, _ = score_rows(model._attention.mesh, head, features, targets, temperature)
    return _unpack(logprobs, *tokens.shape)[:, :-1]


def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
    compute_dtype: DTypeLike | None = None,
    mesh: tuple[int, int] = (1, 1),
) -> Model:
    """Loads a model to call and to differentiate.

    Args:
        name: A name on the Hugging Face Hub, or the folder of a model, a LoRA adapter or one of a
            run's checkpoints. An adapter is added into its base's weights, which needs float32.
        revision: The model's branch, tag or commit on the Hub.
        dtype: The type of the weights. In "bfloat16", which suits a frozen model, most of an
            optimiser's updates would be rounded away.
        compute_dtype: The type of the products, by default `dtype`. To train on an accelerator,
            give "bfloat16", which its fast products and jdelta's attention kernels need.
        mesh: How many ways to shard the weights: (FSDP, tensor-parallel). Batches are split over
            the first.

    Returns:
        A Flax NNX module, all of whose weights are `nnx.Param`s.
    """
    dtype = np.dtype(words.float_dtype("float32" if dtype is None else dtype))
    products = dtype if compute_dtype is None else np.dtype(words.float_dtype(compute_dtype))
    if not (isinstance(mesh, tuple | list) and len(mesh) == 2):
        raise UsageError(f"mesh must be two sizes, (FSDP, tensor-parallel), not {mesh!r:.80}")
    devices = sharding.make_global_mesh(*(arguments.whole("each of mesh", n) for n in mesh))
    opened = open_model(name, revision)
    if isinstance(opened, HFCheckpoint):
        checkpoint, tensors = opened, opened.weights
    elif dtype.itemsize < 4:
        raise UsageError(f"{name} is a LoRA adapter, which {dtype} would round away; use float32")
    else:
        checkpoint, tensors = opened.base, opened.merged()
    params = sharding.load_params(checkpoint.config, tensors, dtype, devices, stacked=True)
    checks.check_finite(params, functools.partial(spec.to_hf, checkpoint.config), str(name))
    attention = PackedAttention.on(devices, checkpoint.config, products)
    matmuls = Matmuls.for_training(devices, checkpoint.config, products)
    return Model(_Source((str(name), revision), checkpoint), params, attention, matmuls)


def open_model(
    name: str | os.PathLike[str], revision: str | None = None, *, lazy: bool = False
) -> "HFCheckpoint | AdaptedCheckpoint":
    """Opens a model, an adapter or a run's checkpoint. The arguments are `HFCheckpoint`'s."""
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a model is a name on the Hub or a folder, not a {type(name).__name__}")
    path = pathlib.Path(name).expanduser()
    if revision is None and not hf.is_model(path):
        if (path / hf.ADAPTER_WEIGHTS).exists():
            return _open_adapter(path)
        if (path / "progress").is_dir():
            return _open_run_checkpoint(path)
        is_among_steps = path.parent.name == "checkpoints" and any(path.parent.glob("*/progress"))
        if is_among_steps or (path / "jdelta-run.json").exists():
            raise UsageError(
                f"{name} is neither a model nor a checkpoint; give a run's model/ folder, or one "
                "that is in its checkpoints/"
            )
    return HFCheckpoint(name, revision, lazy=lazy)


class SavedModel(msgspec.Struct, frozen=True):
    """What a sampler needs beside the weights, and what a run must be resumed with."""

    files: dict[str, bytes]  # The config and the tokenizer.
    adapter_config: dict[str, Any] | None
    base: dict[str, str] = {}  # Hashes of the starting model's weights, by file.
    settings: dict[str, Any] = {}  # Those that a resumed run keeps.


class RunCheckpoint:
    """Reads the weights in a checkpoint of a run, and checks them against its digests."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        with self._reading():
            fields = msgspec.json.decode((path / "progress" / "metadata").read_bytes(), type=dict)
            version = int(fields["format"])
        if version > FORMAT:
            raise FormatError(
                f"the checkpoint {path} has format version {version}, and this jdelta reads up to "
                f"version {FORMAT}: upgrade jdelta"
            )
        self._digests: dict[str, str] | None = None
        if version not in (1, 2, 3) or SEAL in fields:
            self._digests = {"progress": fields.pop(SEAL, "")}
            self._check("progress", json_digest(fields))
            self._digests = fields["digests"]
        self.format = version
        self._fields = fields

    def model(self) -> SavedModel | None:
        """Reads and checks the `model` item. It is None for format 1, which has none."""
        if self.format == 1:
            return None
        with self._reading():
            fields = msgspec.json.decode((self.path / "model" / "metadata").read_bytes())
            self._check("model", json_digest(fields))
            return msgspec.convert(fields, SavedModel)

    def on_host(self, part: str) -> Any:
        """Reads one field of the state, such as "params", into NumPy."""
        import orbax.checkpoint as ocp  # It is slow to import.

        with self._reading(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            like = {part: handler.metadata(epath.Path(self.path.resolve() / "state"))[part]}
        args = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), like)
        tree = self._tree("state", like, args, partial_restore=True)[part]
        if self._digests:
            self._check(part, digest(tree))
        return tree

    def _tree(self, item: str, *positional: Any, **options: Any) -> Any:
        import orbax.checkpoint as ocp

        handler = ocp.PyTreeCheckpointHandler()
        with self._reading(), contextlib.closing(handler):
            args = ocp.args.PyTreeRestore(*positional, **options)
            return handler.restore(epath.Path(self.path.resolve() / item), args=args)

    def _check(self, part: str, actual: str) -> None:
        if self._digests and self._digests[part] != actual:
            raise DigestError(
                f"the checkpoint {self.path} is damaged: {part!r} does not have the digest that it "
                "was saved with"
            )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except JdeltaError:
            raise
        except Exception as error:  # Orbax has no common base for its errors.
            raise FormatError(
                f"the checkpoint {self.path} is damaged, or is not of this model ({error!s:.300})"
            ) from error


def json_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


class AdaptedCheckpoint(NamedTuple):
    """A base model and a LoRA adapter, whose tensors have PEFT's names."""

    base: HFCheckpoint
    adapter: Lora
    tensors: Mapping[str, Any]

    def merged(self) -> dict[str, np.ndarray]:
        """Returns the base's tensors in float32, with the adapter added in."""
        config, weights = self.base.config, self.base.weights
        tensors = without_base_tables(self.base, self.tensors)
        shapes = lora.peft_shapes(config, self.adapter)
        checks.check_tensors(tensors, shapes, "the adapter", needed=r"base_model\..*")
        return {
            name: lora.merged(self.adapter, name, weights[name].astype(np.float32), tensors)
            for name in spec.hf_shapes(config)
        }


def without_base_tables(base: HFCheckpoint, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an adapter's tensors, less the copies of its base's tables that PEFT may save."""
    config, kept = base.config, dict(tensors)
    for table in (EMBEDDINGS, HEAD):
        saved = f"base_model.model.{spec.hf_name(config, table)}"
        own = spec.hf_name(config, EMBEDDINGS if config.tied else table)
        if saved in kept and is_copy(kept[saved], base.weights[own]):
            del kept[saved]
    return kept


def _open_adapter(folder: pathlib.Path) -> AdaptedCheckpoint:
    settings = hf.read_json(folder / hf.ADAPTER_CONFIG)
    base, adapter = _base_and_adapter(settings, folder, str(folder / hf.ADAPTER_CONFIG))
    return AdaptedCheckpoint(base, adapter, dict(SafetensorsFiles(folder / hf.ADAPTER_WEIGHTS)))


def _open_run_checkpoint(path: pathlib.Path) -> HFCheckpoint | AdaptedCheckpoint:
    saved = RunCheckpoint(path)
    model = saved.model()
    whole = _SavedStep(saved, model.files if model else _files_of_run(path))
    if not (model and model.adapter_config):
        return whole
    base, adapter = _base_and_adapter(model.adapter_config, whole.folder, f"the checkpoint {path}")
    tensors = lora.to_peft(base.config, adapter, saved.on_host("params"))
    return AdaptedCheckpoint(base, adapter, tensors)


def _base_and_adapter(
    settings: Mapping[str, Any], files: pathlib.Path, where: str
) -> tuple[HFCheckpoint, Lora]:
    """Opens the base that an adapter names, with any tokenizer that is among its `files`."""
    name = settings.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise UsageError(f"{where} has no base_model_name_or_path")
    try:
        base = HFCheckpoint(name, settings.get("revision"))
    except UsageError as error:
        raise UsageError(f"the base model that {where} names cannot be loaded: {error}") from None
    if has_tokenizer(files):
        base.use_tokenizer(load_tokenizer(files))
    return base, lora.parse_peft(settings, base.config, where)


class _SavedStep(HFCheckpoint):
    """A checkpoint of a run, with its config and tokenizer files in a temporary folder."""

    def __init__(self, saved: RunCheckpoint, files: Mapping[str, bytes]) -> None:
        self._saved = saved
        self._scratch = tempfile.TemporaryDirectory()
        for name in files.keys() & model_files.NAMES:
            pathlib.Path(self._scratch.name, name).write_bytes(files[name])
        super().__init__(self._scratch.name, lazy=True)
        self.name = str(saved.path)

    def tensors(self) -> SafetensorsFiles:
        raise UsageError(f"{self.name} has only the trained weights; use the run's model/ folder")

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return spec.to_hf(self.config, self._saved.on_host("params"))


def _files_of_run(checkpoint: pathlib.Path) -> dict[str, bytes]:
    """Finds the config and tokenizer files for a checkpoint of format 1, which has none."""
    run = checkpoint.resolve().parent.parent
    files = model_files.read(run / "model")
    if files:
        return files
    if not (run / "stream").is_dir():
        raise UsageError(
            f"{checkpoint} is from a release whose checkpoints have no config; copy the model's "
            f"config and tokenizer files into {run / 'model'}"
        )
    stream = Stream(Store(str(run / "stream")))
    head = stream.existing()
    return model_files.load(stream, head.id, stream.version(head.id, head.newest))
