"""Generate the manual's reference from the docstrings, and its llms.txt from the pages."""

import ast
import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..cli import COMMANDS
from ..commands import docstrings
from ..commands.ask.sections import MANUAL, plain
from ..commands.scripts import shipped_scripts

PUBLIC = (
    "gpu_envs",
    "gpu_buffers",
    "gpu_buffers.compat",
    "gpu_buffers.run",
    "gpu_buffers.run.networks",
    "gpu_algos.parts",
    "gpu_benchmark.loading",
)
PROTOCOLS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")
# Only the library calls these, so no release promises them.
INTERNAL = frozenset(
    "invert pop_lost reward_teams scripted_policies looks set_up constant never intensities moves_and_words padded "
    "scatter of_one_environment play showing shown".split()
)
INTRODUCTION = """# Reference

This is the public interface: later releases keep every name, argument and default on this page.
Other names are internal. It is generated from the docstrings, by `python -m gpu_benchmark.studies.manual`.

## Scripts

Each module of `gpu_algos` has the dataclass `Args`, whose fields are its flags, and `PRESETS`.
`main(args)` trains, and returns what it writes to `result.json`. `Policy(env, args)` is what it scores and exports.
`--help` lists a script's flags.
"""


def public_names(package: str) -> dict[str, Any]:
    module = importlib.import_module(package)
    own = [name for name, each in vars(module).items() if getattr(each, "__module__", None) == package]
    return {name: getattr(module, name) for name in getattr(module, "__all__", own)}


def prose(text: str | None) -> str:
    """On one line. Outside code, nothing in it counts as Markdown."""
    parts = " ".join((text or "").split()).split("`")
    return "`".join(x if index % 2 else re.sub(r"([*<\[|])", r"\\\1", x) for index, x in enumerate(parts))


def signature(name: str, node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).removeprefix("/, ")
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return f"{name}({arguments}){returns}"


def source_of(thing: Any) -> ast.ClassDef | ast.FunctionDef:
    thing = inspect.unwrap(thing)
    return docstrings.definition(Path(inspect.getfile(thing)), thing.__name__)


def members(node: ast.ClassDef | ast.FunctionDef) -> Iterator[tuple[str, str]]:
    """Each one's name and line."""
    for field in docstrings.fields_of(node):
        default = f" = {field.default}" * bool(field.default)
        yield field.name, f"- `{field.name}: {field.kind}{default}` {prose(field.text)}"
    for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
        is_value = any(ast.unparse(each).endswith(("property", "setter")) for each in method.decorator_list)
        written = method.name if is_value else signature(method.name, method)
        yield method.name, f"- `{written}` {prose(ast.get_docstring(method))}"


def is_promised(member: str) -> bool:
    return member[0] != "_" and member not in INTERNAL


def describe_class(name: str, kind: type, public: list[Any]) -> list[str]:
    """With the members of its bases, up to one that has an entry of its own."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gpu_")]
    listed = next((base for base in ours[1:] if base in public), None)
    nodes, lines = [source_of(base) for base in ours], dict[str, str]()
    for node in nodes[: ours.index(listed) if listed else None]:
        for member, line in members(node):
            lines.setdefault(member, line.rstrip())
    methods = (each for node in nodes for each in node.body if isinstance(each, ast.FunctionDef))
    init = next((each for each in methods if each.name == "__init__"), None)
    texts = [ast.get_docstring(nodes[0]), init and ast.get_docstring(init)]
    texts += [f"It has the members of `{listed.__name__}` too." if listed else ""]
    return [
        f"```python\n{signature(name, init)}\n```" if init else "",
        " ".join(prose(text) for text in texts if text),
        "\n".join(line for member, line in lines.items() if member in PROTOCOLS or is_promised(member)),
    ]


def describe_types(module: ModuleType) -> list[str]:
    """Those of its names that have a string below them, and the functions in its `__all__`."""
    body = ast.parse(inspect.getsource(module)).body
    lines = (
        f"- `{ast.unparse(node.targets[0])}` {prose(text)}"
        for node, below in itertools.pairwise(body)
        if isinstance(node, ast.Assign) and (text := docstrings.text_of(below))
    )
    listed = getattr(module, "__all__", ())
    functions = (node for node in body if isinstance(node, ast.FunctionDef) and node.name in listed)
    calls = (f"- `{signature(node.name, node)}` {prose(ast.get_docstring(node))}" for node in functions)
    return [prose(module.__doc__), "\n".join([*lines, *calls])]


def describe(name: str, thing: Any, public: list[Any]) -> list[str]:
    if inspect.isclass(thing):
        return describe_class(name, thing, public)
    if inspect.ismodule(thing):
        return describe_types(thing)
    if isinstance(thing, dict):
        return ["A dict with the keys " + ", ".join(f"`{key}`" for key in thing) + "."]
    if inspect.isroutine(thing) and isinstance(node := source_of(thing), ast.FunctionDef):
        return [f"```python\n{signature(name, node)}\n```", prose(ast.get_docstring(node))]
    return [f"The type `{thing}`."]


def reference() -> str:
    summaries = {name: ast.get_docstring(ast.parse(path.read_bytes())) for name, path in shipped_scripts().items()}
    scripts = [f"- `{name}`: " + prose((text or "").partition("\n\n")[0]) for name, text in summaries.items()]
    parts = [INTRODUCTION.strip(), "\n".join(scripts), "## Commands"]
    for name in COMMANDS:
        _, _, summary, arguments = docstrings.command(name)
        lines = (f"- `{flag}` {prose(text)}".rstrip() for flag, text in arguments.items())
        parts += [f"### gatherrl {name}", prose(summary), "\n".join(lines)]
    public = [thing for package in PUBLIC for thing in public_names(package).values() if inspect.isclass(thing)]
    for package in PUBLIC:
        parts += [f"## {package}", prose(importlib.import_module(package).__doc__)]
        for name, thing in public_names(package).items():
            parts += [f"### {name}", *describe(name, thing, public)]
    return "\n\n".join(filter(None, parts)) + "\n"


def page_list() -> str:
    """In the form of llmstxt.org: each page with its first sentence."""
    lines = ["# GatherRL", "", "> Reinforcement learning in single readable files, in plain PyTorch.", ""]
    lines += ["Before you edit a script, read editing.md. Take flags from --help, and never guess one."]
    for heading, folder in (("Manual", MANUAL), ("Algorithms", MANUAL / "algorithms")):
        lines += ["", f"## {heading}", ""]
        for path in sorted(folder.glob("*.md")):
            title, _, text = path.read_text(encoding="utf-8").partition("\n")
            paragraphs = re.sub(r"```.*?```|`", "", text, flags=re.DOTALL).split("\n\n")
            first = next(plain(each) for each in paragraphs if re.match(r"\s*[\w\[]", each))
            sentence = re.split(r"(?<=[.?])(?<!et al\.) ", first)[0]
            lines.append(f"- [{title.lstrip('# ')}]({path.relative_to(MANUAL).as_posix()}): {sentence}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (MANUAL / "reference.md").write_text(reference(), encoding="utf-8")
    (MANUAL / "llms.txt").write_text(page_list(), encoding="utf-8")
