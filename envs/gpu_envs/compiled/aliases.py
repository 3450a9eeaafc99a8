"""Refuse a second name for an array on `self` that is still used after the array has been assigned anew.

In Python that name keeps the old values. A copy has one place for the array, so compiled it would have the new ones.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .fields import Field
from .source import Place, definition_of

VIEWS = ("T", "reshape", "ravel", "view", "transpose", "squeeze")


def attribute_in(node: Any) -> str | None:
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None


def flattened(node: Any) -> list[Any]:
    return [x for each in node.elts for x in flattened(each)] if isinstance(node, ast.Tuple | ast.List) else [node]


class Aliases:
    def __init__(self, functions: Iterable[Any], fields: Mapping[str, Field]) -> None:
        self.trees, self.fields = {function: definition_of(function) for function in functions}, fields

    def require_none(self) -> None:
        for function, tree in self.trees.items():
            for line, name in self.stale_in(tree):
                cause = f"self.{name} is assigned anew while its old values are still in use: take a .copy() of those."
                raise Place(function.__code__.co_filename, line).error(cause)

    def view_of(self, node: Any, views: Mapping[str, tuple[str, int]]) -> tuple[str, int] | None:
        """The attribute whose memory an expression has, and its number of axes. `views` has that for local names."""
        if (name := attribute_in(node)) in self.fields:
            found: Any = name, len(self.fields[str(name)].shape)
        elif isinstance(node, ast.Subscript) and (found := self.view_of(node.value, views)):
            found = found[0], found[1] - sum(not isinstance(each, ast.Slice) for each in flattened(node.slice))
        elif isinstance(node, ast.Call | ast.Attribute):
            called = getattr(node, "func", node)
            found = self.view_of(called.value, views) if getattr(called, "attr", "") in VIEWS else None  # type: ignore[union-attr]
        else:
            found = views.get(node.id) if isinstance(node, ast.Name) else None
        return found if found and found[1] > 0 else None

    def assigned_by(self, node: Any, callers: tuple[str, ...] = ()) -> set[str]:
        """By a statement itself, or by all that a call of a method does."""
        if isinstance(node, ast.Assign):
            return {name for target in node.targets for each in flattened(target) if (name := attribute_in(each))}
        if not isinstance(node, ast.Call) or (method := getattr(node.func, "attr", "")) in callers:
            return set()
        inside = (each for tree in self.trees.values() if tree.name == method for each in ast.walk(tree))
        return {name for each in inside for name in self.assigned_by(each, (*callers, method))}

    def stale_in(self, tree: ast.FunctionDef) -> Iterator[tuple[int, str]]:
        """Follows the source in its order, and each loop twice, but not which branch is taken."""
        views: dict[str, tuple[str, int]] = {}
        taken_at: dict[str, int] = {}
        stale: dict[str, str] = {}
        for node in in_order(tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in stale:
                yield taken_at[node.id], stale[node.id]
            assigned = self.assigned_by(node)
            given = node.args if isinstance(node, ast.Call) else getattr(getattr(node, "value", None), "elts", [])
            yield from ((node.lineno, x[0]) for each in given if (x := self.view_of(each, views)) and x[0] in assigned)
            for name, view in list(self.bound_by(node, views)):
                views.pop(name, None), stale.pop(name, None)
                views |= {name: view} if view else {}
                taken_at[name] = node.lineno
            stale |= {name: view[0] for name, view in views.items() if view[0] in assigned}

    def bound_by(self, node: Any, views: Mapping[str, tuple[str, int]]) -> Iterator[tuple[str, Any]]:
        for target in node.targets if isinstance(node, ast.Assign) else ():
            names, values = flattened(target), flattened(node.value)
            rows = [ast.Subscript(node.value, ast.Constant(0))] * len(names)
            for name, value in zip(names, values if len(values) == len(names) else rows, strict=True):
                if isinstance(name, ast.Name):
                    yield name.id, self.view_of(value, views)


def in_order(node: Any) -> Iterator[Any]:
    """Each node after those inside it."""
    for _ in range(2 if isinstance(node, ast.For | ast.While) else 1):
        for child in ast.iter_child_nodes(node):
            yield from in_order(child)
    yield node
