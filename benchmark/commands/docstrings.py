"""What the source says of its flags and fields, read without running it."""

import ast
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..cli import COMMANDS


class Field(NamedTuple):
    name: str
    kind: str
    default: str
    """Empty if it has none."""
    text: str
    line: int


def definition(path: Path, name: str) -> ast.ClassDef | ast.FunctionDef:
    body = ast.parse(path.read_bytes()).body
    return next(node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name)


def text_of(node: ast.stmt | None) -> str:
    """On one line. Empty unless the statement is a bare string."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return " ".join(str(node.value.value).split())
    return ""


def fields_of(node: ast.ClassDef | ast.FunctionDef) -> Iterator[Field]:
    """A class's annotated attributes, each with the string below it."""
    for statement, below in itertools.zip_longest(node.body, node.body[1:]):
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            kind, default = (ast.unparse(each) if each else "" for each in (statement.annotation, statement.value))
            yield Field(statement.target.id, kind, default, text_of(below), statement.lineno)


class Command(NamedTuple):
    path: Path
    line: int
    summary: str
    arguments: dict[str, str]
    """The help of each, under its spelling on the command line."""


def command(name: str) -> Command:
    module, function, _ = COMMANDS[name]
    package = Path(__file__).parents[module.startswith("..")]
    path = package.joinpath(*module.lstrip(".").split(".")).with_suffix(".py")
    node = definition(path, function)
    assert isinstance(node, ast.FunctionDef)
    summary, _, listed = (ast.get_docstring(node) or "").partition("Args:")
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE))
    spellings = {each.arg: each.arg.upper() for each in node.args.posonlyargs}
    spellings |= {each.arg: "--" + each.arg.replace("_", "-") for each in node.args.args + node.args.kwonlyargs}
    arguments = {spelling: " ".join(helps.get(name, "").split()) for name, spelling in spellings.items()}
    return Command(path, node.lineno, " ".join(summary.split()), arguments)
