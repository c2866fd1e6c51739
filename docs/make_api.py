"""Writes `api.md` from the docstrings. `make docs` runs it.

It reads the source and imports none of it, so it needs neither JAX nor PyTorch.
"""

import ast
import functools
import itertools
import pathlib
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
PACKAGES = ("jdelta", "jdelta.torch", "jdelta.orbax", "jdelta.models", "jdelta.rl")
WIDTH = 100

_PREFACE = """<!-- fmt:off -->
# API reference

`make docs` writes this page from the docstrings. `jdelta --help` describes the command."""
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises):\n")


class Definition(NamedTuple):
    """A class, a function or an assignment, and the module whose names it uses."""

    module: str
    node: ast.stmt


@functools.cache
def parse(module: str) -> ast.Module:
    path = ROOT.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8"))


def code(node: ast.AST) -> str:
    """With the quotes that the source has."""
    return ast.unparse(node).replace("'", '"')


def find(module: str, name: str) -> Definition | None:
    """Follows imports to where `name` is defined. None if that is outside jdelta."""
    body = parse(module).body
    guarded = [inner for node in body if isinstance(node, ast.If) for inner in node.body]
    for node in body + guarded:
        match node:
            case ast.ImportFrom(module=str(source)) if source.startswith("jdelta"):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return find(source, alias.name)
            case _ if name_of(node) == name:
                return Definition(module, node)
    return None


def name_of(node: ast.stmt) -> str | None:
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def exports(package: str) -> dict[str, Definition]:
    names = ast.literal_eval(find(package, "__all__").node.value)
    found = {name: find(package, name) for name in names}
    # Errors matter least, and there are many.
    return dict(sorted(found.items(), key=lambda item: (item[0].endswith("Error"), item[0])))


def members(cls: Definition) -> dict[str, Definition]:
    """Its fields, properties and methods, with those of its bases in jdelta."""
    found = {}
    for base in cls.node.bases:
        generic = base.value if isinstance(base, ast.Subscript) else base
        if parent := find(cls.module, code(generic)):
            found |= members(parent)
    for node in cls.node.body:
        if (name := name_of(node)) and not any(x.endswith(".setter") for x in decorators(node)):
            found[name] = Definition(cls.module, node)
    return found


def decorators(node: ast.stmt) -> list[str]:
    return [code(decorator) for decorator in getattr(node, "decorator_list", [])]


def prose(docstring: str | None) -> Iterator[str]:
    """Markdown paragraphs, from a docstring in Google's style."""
    for paragraph in filter(None, (docstring or "").split("\n\n")):
        if heading := _SECTION.match(paragraph):
            body = textwrap.dedent(paragraph[heading.end() :])
            if heading[1] == "Returns":
                yield f"**Returns:** {body}"
            else:
                yield f"**{heading[1]}:**"
                entries = re.sub(r"^([\w*]+):", r"- `\1`:", body, flags=re.MULTILINE)
                yield entries.replace("\n    ", "\n  ")
        elif paragraph.lstrip().startswith(">>>"):
            yield f"```pycon\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield paragraph


def value_of(module: str, default: ast.expr) -> str:
    """A default as the caller would write it, so a named constant gives its value."""
    if isinstance(default, ast.Name) and (named := find(module, default.id)):
        return code(named.node.value) if isinstance(named.node, ast.Assign) else "..."
    return code(default)


def parameters(function: Definition) -> Iterator[str]:
    def written(argument: ast.arg, default: ast.expr | None = None) -> str:
        text = code(argument)
        return text if default is None else f"{text} = {value_of(function.module, default)}"

    given = function.node.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield written(argument, default)
    if given.vararg or given.kwonlyargs:
        yield f"*{written(given.vararg)}" if given.vararg else "*"
    yield from map(written, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        yield f"**{written(given.kwarg)}"


def signature(name: str, function: Definition) -> str:
    listed = list(parameters(function))
    result = "" if function.node.name == "__init__" else f" -> {code(function.node.returns)}"
    text = f"{name}({', '.join(listed)}){result}"
    if len(text) > WIDTH:
        text = f"{name}(\n" + "".join(f"    {parameter},\n" for parameter in listed) + f"){result}"
    return f"```python\n{text}\n```"


def fields(cls: Definition, indent: str = "") -> Iterator[str]:
    """A list item for each public field, with the string that follows it in the source."""
    for node, following in itertools.pairwise([*cls.node.body, None]):
        if not isinstance(node, ast.AnnAssign) or name_of(node).startswith("_"):
            continue
        default = node.value
        meaning = following.value.value if isinstance(following, ast.Expr) else ""
        match default:
            case ast.Call(args=[given, ast.Constant(value=str(help_text)), *_]):  # GRPOConfig's.
                default = given
                meaning = help_text
            case ast.Call():  # `dataclasses.field`.
                default = None
        kind = code(node.annotation)
        shown = "" if default is None else f" = {value_of(cls.module, default)}"
        yield f"{indent}- `{name_of(node)}: {kind}{shown}` {' '.join(meaning.split())}".rstrip()
        record = find(cls.module, kind)
        if record and any("dataclass" in x for x in decorators(record.node)):
            yield from fields(record, indent + "  ")


def public(cls: Definition) -> dict[str, Definition]:
    """The constructor counts if the class's docstring describes its arguments."""
    has_arguments = "Args:" in (ast.get_docstring(cls.node) or "")
    return {
        name: member
        for name, member in members(cls).items()
        if not name.startswith("_") or (name == "__init__" and has_arguments)
    }


def describe_class(name: str, cls: Definition) -> Iterator[str]:
    found = public(cls)
    if constructor := found.pop("__init__", None):
        yield signature(name, constructor)
    yield from prose(ast.get_docstring(cls.node))
    if name.endswith("Error"):
        yield f"It is a kind of {' and '.join(f'`{code(x)}`' for x in cls.node.bases)}."
    if listed := "\n".join(fields(cls)):
        yield "**Fields:**"
        yield listed
    for short, member in found.items():
        if isinstance(member.node, ast.FunctionDef):
            yield f"#### `{name}.{short}`"
            if any(x.endswith("property") for x in decorators(member.node)):
                yield f"```python\n{short}: {code(member.node.returns)}\n```"
            else:
                is_of_class = "classmethod" in decorators(member.node)
                yield signature(f"{name}.{short}" if is_of_class else short, member)
            yield from prose(ast.get_docstring(member.node))


def annotations(definition: Definition) -> Iterator[tuple[str, ast.expr]]:
    """Each type that its entry shows, with the module in which that is written."""
    match definition.node:
        case ast.ClassDef():
            for member in public(definition).values():
                yield from annotations(member)
        case ast.FunctionDef(args=given, returns=result):
            kinds = [x.annotation for x in ast.walk(given) if isinstance(x, ast.arg)] + [result]
            yield from ((definition.module, kind) for kind in kinds if kind)
        case ast.AnnAssign(annotation=kind):
            yield definition.module, kind


def aliases(kinds: Iterable[tuple[str, ast.expr]]) -> Iterator[str]:
    """The definition of each type alias in those types, and in the aliases themselves."""
    for module, kind in kinds:
        for name in (node.id for node in ast.walk(kind) if isinstance(node, ast.Name)):
            alias = find(module, name)
            if alias and isinstance(alias.node, ast.Assign | ast.AnnAssign):
                yield f"{name} = {code(alias.node.value)}"
                yield from aliases([(alias.module, alias.node.value)])


def paragraphs() -> Iterator[str]:
    yield _PREFACE
    for package in PACKAGES:
        yield f"## `{package}`"
        yield from prose(ast.get_docstring(parse(package)))
        found = exports(package)
        links = (f"[`{name}`](#{(package + name).replace('.', '').lower()})" for name in found)
        yield textwrap.fill(", ".join(links), WIDTH)
        for name, definition in found.items():
            yield f"### `{package}.{name}`"
            if isinstance(definition.node, ast.ClassDef):
                yield from describe_class(name, definition)
            else:
                yield signature(name, definition)
                yield from prose(ast.get_docstring(definition.node))
    every = (definition for package in PACKAGES for definition in exports(package).values())
    kinds = itertools.chain.from_iterable(map(annotations, every))
    yield "## Types"
    yield "The signatures above use these short names, which are not exported."
    yield "```python\n" + "\n".join(sorted(set(aliases(kinds)))) + "\n```"


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
