"""What can be read off a code object."""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

# No operation raises these because of a tensor's values.
NOT_FROM_VALUES = set(
    "AttributeError FileNotFoundError ImportError KeyError KeyboardInterrupt ModuleNotFoundError NameError OSError "
    "StopIteration TypeError".split()
)


@functools.lru_cache(4096)
def names_by_line(code: CodeType, identity: int) -> dict[int | None, list[tuple[str, str]]]:
    """Each name with its kind. Code that compares equal may still lie on other lines, hence its `id`."""
    names, steps = defaultdict(list), list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        line = step.positions.lineno if step.positions else None
        if step.opname == "IMPORT_NAME":
            names[line].append(("import", "." * steps[index - 2].argval + step.argval))
        elif step.opname.endswith(("_GLOBAL", "_NAME")) and step.opcode in dis.hasname:
            names[line].append(("global", step.argval))
        elif step.opcode in dis.hasname:
            called = step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr
            names[line].append(("method" if called else "attribute", step.argval))
        elif step.opcode in dis.hasfree or step.opcode in dis.haslocal:
            both = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names[line] += [("variable", name) for name in both if name in code.co_freevars]
    return names


@functools.lru_cache(4096)
def catching_ranges(code: CodeType) -> list[range]:
    """The offsets at which an `except` could take an operation's error."""
    steps, entries = list(dis.get_instructions(code)), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def catches(entry: Any) -> bool:
        first, *handler = (step for step in steps if step.offset >= entry.target)
        if first.opname == "PUSH_EXC_INFO" and any(caught - NOT_FROM_VALUES for caught in clauses(handler)):
            return True
        return any(
            outer.start <= entry.target < outer.end and catches(outer) for outer in entries if outer is not entry
        )

    return [range(entry.start, entry.end) for entry in entries if catches(entry)]


def clauses(handler: list[dis.Instruction]) -> Iterator[set[str]]:
    """The names in each `except` of a handler. There are none in that of a `with` or a `finally`."""
    if handler[0].opname == "POP_TOP":
        yield {"BaseException"}
    names: set[str] = set()
    for index, step in enumerate(handler):
        if step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            yield names
            following = next(each.argval for each in handler[index:] if "POP_JUMP" in each.opname)
            yield from clauses([each for each in handler if each.offset >= following])
        if not step.opname.startswith(("LOAD_", "BUILD_", "EXTENDED_ARG", "NOP")):
            return
        names |= {str(step.argval)} if step.opname.startswith("LOAD_") else set()


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def assigned_by(code: CodeType) -> Iterator[str]:
    """The attributes, globals and shared variables that it may assign."""
    for step in dis.get_instructions(code):
        action, _, kind = step.opname.partition("_")
        if action in ("STORE", "DELETE") and (kind in ("ATTR", "GLOBAL") or step.argval in code.co_freevars):
            yield step.argval
