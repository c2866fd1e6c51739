"""Residual leaves: computed from kept sources, and again only when one of those changes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.backends import words
from jdelta.backends.base import Array
from jdelta.format.manifest import Manifest
from jdelta.format.tensor import Tensor
from jdelta.layout import aliases, program, shards
from jdelta.layout.hosts import ALONE, Hosts
from jdelta.layout.plan import Plan
from jdelta.layout.shards import PlacedTensor
from jdelta.weights.leaves import Leaves, as_they_are

# Spreading these over devices would change the order of their additions, and so their rounding.
_SUMMING = frozenset(
    "conv_general_dilated cumlogsumexp cumprod cumsum dot_general reduce reduce_prod reduce_sum "
    "reduce_window_sum scatter-add".split()
)


@dataclasses.dataclass(frozen=True)
class _Group:
    """Leaves on the same devices that come from the same sources, and so share a computation."""

    leaves: list[PlacedTensor]
    sources: list[PlacedTensor]
    jaxpr: core.ClosedJaxpr
    arrays: Sequence[Array | None] = (None,)
    made_from: bytes = b""  # The sources' sums when `arrays` were computed.
    checksum: bytes = b""  # Of this host's shards of `arrays`, taken then.


class Residuals:
    """A subscriber's residual leaves, and the `sources` that its replica must hold for them."""

    def __init__(self, plan: Plan, hosts: Hosts, backend: str | None) -> None:
        self._mesh = plan.mesh
        self._hosts = hosts
        self._backend = backend
        self._slots_of = functools.cache(functools.partial(as_they_are, replicas=True))
        self._groups = []
        if plan.program:
            alike: dict[object, list[PlacedTensor]] = {}
            for leaf, _ in plan.residual:
                devices = leaf.sharding and frozenset(leaf.sharding.device_set)
                inputs = plan.program.subset({leaf.tensor.name}).inputs
                alike.setdefault((inputs, devices), []).append(leaf)
            for leaves in alike.values():
                inputs, jaxpr = plan.program.subset({leaf.tensor.name for leaf in leaves})
                sources = [_beside(plan.sources[name], leaves[0]) for name in inputs]
                self._groups.append(_Group(leaves, sources, jaxpr))
        self.sources = list(dict.fromkeys(s for group in self._groups for s in group.sources))

    def refresh(
        self, sources: Mapping[PlacedTensor, Array], manifest: Manifest
    ) -> dict[str, Array | None]:
        """Recomputes the leaves that are out of date or were altered: all of them, or none.

        Returns:
            Every residual leaf, by name.
        """
        if not self._groups:
            return {}
        rows = manifest.catalog.rows
        stamps = [
            manifest.sums[[rows[source.tensor.name] for source in group.sources]].tobytes()
            for group in self._groups
        ]
        with self._hosts.together():
            stale = [
                group.made_from != stamp
                or any(map(shards.is_gone, group.arrays))
                or group.checksum != self._checksum(group.arrays)
                for group, stamp in zip(self._groups, stamps, strict=True)
            ]
        groups = list(self._groups)
        for i in np.flatnonzero(self._hosts.gather(np.array(stale)).any(0)):
            with self._hosts.together():
                arrays = self._compute(groups[i], [sources[s] for s in groups[i].sources])
                checksum = self._checksum(arrays)
            groups[i] = dataclasses.replace(
                groups[i], arrays=arrays, made_from=stamps[i], checksum=checksum
            )
        self._groups = groups
        return {
            leaf.tensor.name: array
            for group in groups
            for leaf, array in zip(group.leaves, group.arrays, strict=True)
        }

    def _compute(self, group: _Group, sources: list[Any]) -> list[Array]:
        """Computes a group's leaves op by op, as calling `convert` would, so they round alike."""
        sources = list(map(_narrowed, sources, group.jaxpr.in_avals))
        if any(any(eqn.params.get("donated_invars", ())) for eqn in group.jaxpr.eqns):
            sources = list(map(aliases.copy, sources))
        if self._mesh:
            sources = jax.device_put(sources, NamedSharding(self._mesh, PartitionSpec()))
        with jax.set_mesh(self._mesh):
            if not self._mesh and not _SUMMING.isdisjoint(program.primitives(group.jaxpr.jaxpr)):
                sources = [_replicated(source) for source in sources]
            results = core.jaxpr_as_fun(group.jaxpr)(*sources)
        with jax.set_mesh(None):
            return list(map(_deliver, results, group.leaves))

    def _checksum(self, arrays: Sequence[Any]) -> bytes:
        """Returns the sums of every copy of every shard on this host, as bytes."""
        placed = tuple(shards.placed(str(index), x) for index, x in enumerate(arrays))
        leaves = Leaves(self._slots_of(placed), ALONE, self._backend)
        leaves.hold(arrays, donated=False)
        return leaves.replica.measure().held.tobytes()


def _beside(source: Tensor, leaf: PlacedTensor) -> PlacedTensor:
    """Returns a place for a source on the devices of a leaf, spread out if its shape allows."""
    if not isinstance(leaf.sharding, NamedSharding):
        return PlacedTensor(source, leaf.sharding or shards.default_sharding())
    mesh = Mesh(leaf.sharding.mesh.devices, leaf.sharding.mesh.axis_names)
    if source.shape == leaf.tensor.shape:
        return PlacedTensor(source, NamedSharding(mesh, leaf.sharding.spec))
    axis = next((k for k, size in enumerate(source.shape) if size % mesh.size == 0), None)
    spec = () if axis is None else (*[None] * axis, mesh.axis_names)
    return PlacedTensor(source, NamedSharding(mesh, PartitionSpec(*spec)))


def _narrowed(x: jax.Array, traced: Any) -> jax.Array:
    """Casts a source to its traced dtype, which with x64 off has 32 bits in place of 64."""
    with words.local(x64=True):
        return x if x.dtype == traced.dtype else x.astype(traced.dtype)


def _replicated(x: jax.Array) -> jax.Array:
    if isinstance(x.sharding, NamedSharding):
        return _move(x, x.sharding.update(spec=PartitionSpec()))
    return x


def _deliver(result: Any, leaf: PlacedTensor) -> Array:
    """Returns a result with the sharding and layout of `leaf`, or in NumPy if it has none."""
    if leaf.sharding is None:
        return words.fetch(result).copy()
    if leaf.sharding == shards.default_sharding() and not getattr(result, "committed", False):
        return words.lay_out(jax.device_put(result, may_alias=False), leaf.layout)
    return words.lay_out(_move(jax.numpy.asarray(result), leaf.sharding), leaf.layout)


def _move(x: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """Returns a copy with another sharding.

    It travels as words, which collectives do not rewrite.
    """
    moved = jax.device_put(words.to_words(x), sharding, may_alias=False)
    return jax.device_put(words.from_words(moved, str(x.dtype)), sharding)
