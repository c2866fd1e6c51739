"""What programs rely on: names, arguments, defaults and flags. It may grow, and never shrinks.

`surface.txt` has a line for each. `python -m tests.test_surface` prints today's.
"""

import dataclasses
import importlib
import inspect
import pathlib

import typer

from jdelta import cli

PACKAGES = ("jdelta", "jdelta.orbax", "jdelta.rl", "jdelta.torch")
PROTOCOLS = ("__enter__", "__exit__")


def arguments(name, function):
    """A positional argument is pinned with its place, and a keyword with its name alone."""
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        default = "<function>" if inspect.isfunction(parameter.default) else repr(parameter.default)
        shown = "" if parameter.default is parameter.empty else f"={default}"
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.name != "self" and not parameter.name.startswith("_"):
            yield f"{name}({'' if keyword else f'{place}: '}{stars}{parameter.name}{shown})"


def members(name, cls):
    if issubclass(cls, Exception):
        bases = (base for base in cls.__mro__[1:] if issubclass(base, Exception))
        yield from (f"{name} is a {base.__name__}" for base in bases)
    else:
        yield from arguments(name, cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jdelta.")]
    inherited = [member for base in ours if inspect.isabstract(base) for member in vars(base)]
    for member in sorted({*vars(cls), *inherited, *fields}):
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = inspect.isroutine(value) and member not in fields
            yield from arguments(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def flags(name, command):
    yield name
    positional = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter in positional:
            names = [f"argument {positional.index(parameter)}"]
        yield from (f"{name} {flag} [{parameter.default}]" for flag in names)
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def surface():
    for package in map(importlib.import_module, PACKAGES):
        for short in package.__all__:
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            yield from members(name, value) if inspect.isclass(value) else arguments(name, value)
    yield from flags("$ jdelta", typer.main.get_command(cli.app))


def test_the_public_surface_is_the_pinned_one():
    pinned = set(pathlib.Path(__file__).with_name("surface.txt").read_text().splitlines())
    found = set(surface())
    assert not pinned - found, "released programs rely on these"
    assert not found - pinned, "whatever is public is kept for good; pin it, or make it private"


if __name__ == "__main__":
    print(*surface(), sep="\n")
