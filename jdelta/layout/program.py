"""A `convert` function, traced once, and ways to run its equations."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from jdelta.backends import words
from jdelta.errors import JdeltaError, UsageError
from jdelta.layout import trees
from jdelta.layout.trees import PyTree, Tree

Convert = Callable[[Any], PyTree]

# Primitives that only move elements, and so mean the same on words as on floats.
MOVES = frozenset(
    "broadcast_in_dim concatenate dynamic_slice pad reshape slice split squeeze stack tile "
    "transpose unstack".split()
)


class Subset(NamedTuple):
    """A jaxpr that computes some of a program's outputs, and the inputs that it needs."""

    inputs: tuple[str, ...]
    jaxpr: core.ClosedJaxpr


class Program:
    """The jaxpr of `convert`, with the names of its inputs and the tensors that it gives."""

    def __init__(self, convert: Convert, inputs: Tree) -> None:
        self.inputs = tuple(inputs.leaves)

        def flat(*leaves: Any) -> list[Any]:
            result = convert(inputs.unflatten(leaves))
            outputs = trees.flatten(result)
            self.outputs = outputs.skeleton()
            self.outline = trees.outline(result, outputs)
            return list(outputs.leaves.values())

        try:
            self.jaxpr = jax.make_jaxpr(flat)(*inputs.leaves.values())
        except JdeltaError:
            raise
        except Exception as error:
            raise UsageError(f"tracing convert failed: {type(error).__name__}: {error}") from error
        avals = zip(self.outputs.leaves, self.jaxpr.out_avals, strict=True)
        self.tensors = {name: trees.describe(name, aval) for name, aval in avals}

    @property
    def explicit_mesh(self) -> jax.sharding.Mesh | None:
        """The mesh of the arrays that `convert` closes over, if it has explicit axes."""
        shardings = (getattr(x, "sharding", None) for x in self.jaxpr.consts)
        meshes: Iterator[Any] = (s.mesh for s in shardings if isinstance(s, jax.NamedSharding))
        return next((mesh for mesh in meshes if mesh.explicit_axes), None)

    def subset(self, outputs: Collection[str]) -> Subset:
        """Returns the part of the program that computes `outputs`, in the program's order."""
        jaxpr, used = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, [n in outputs for n in self.tensors])
        inputs = tuple(name for name, needed in zip(self.inputs, used, strict=True) if needed)
        return Subset(inputs, core.ClosedJaxpr(jaxpr, self.jaxpr.consts))


def interpret(
    jaxpr: core.ClosedJaxpr,
    args: Sequence[Any],
    constant: Callable[[Any, Any], Any],
    apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Runs a jaxpr on values of any kind, looking inside nested `jit`.

    `constant` makes a value from an array and its type, and `apply` evaluates one equation.
    """
    body = jaxpr.jaxpr
    env = dict(zip(body.invars, args, strict=True))
    env |= {var: constant(x, var.aval) for var, x in zip(body.constvars, jaxpr.consts, strict=True)}

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]

    for eqn in body.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive is core.primitives.jit_p:
            results: Sequence[Any] = interpret(eqn.params["jaxpr"], operands, constant, apply)
        else:
            results = apply(eqn, operands)
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def dtype_of(atom: Any) -> str:
    return str(atom.aval.dtype)


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], in_context: bool = True) -> Sequence[Any]:
    """Evaluates an equation; with `in_context`, under the mesh that it was traced with."""
    with eqn.ctx.manager if in_context else contextlib.nullcontext():
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def bind_exactly(eqn: core.JaxprEqn, operands: Sequence[Any], in_context: bool) -> Sequence[Any]:
    """Does `bind`, but moves floats as words, since XLA may rewrite the NaNs that it moves."""
    dtype = dtype_of(eqn.invars[0]) if eqn.primitive.name in MOVES else ""
    if "float" not in dtype or not words.is_plain(dtype):
        return bind(eqn, operands, in_context)
    pairs = zip(operands, map(dtype_of, eqn.invars), strict=True)
    moved = [words.to_words(jnp.asarray(x, dtype)) if kind == dtype else x for x, kind in pairs]
    return [words.from_words(result, dtype) for result in bind(eqn, moved, in_context)]


def primitives(jaxpr: core.Jaxpr) -> Iterator[str]:
    """Yields the name of each equation's primitive, in nested jaxprs too."""
    yield from (eqn.primitive.name for eqn in jaxpr.eqns)
    for inner in core.subjaxprs(jaxpr):
        yield from primitives(inner)
