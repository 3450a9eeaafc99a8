"""Statements that pass values to each other, joined into loops."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..trace import Buffer, View
from .statements import POSITION, Statement, memory_order, permuted

MOST_STATEMENTS = 64
# A loop of fewer elements is not worth vectorising, so it may mix any statements.
SMALL = 32
ONE_AT_A_TIME = re.compile(r"__builtin_(sin|cos|tan|asin|acos|atan|erf|pow)|(remainder|quotient)_|_f64\(")
COSTLY = re.compile(r"_f32\(|__builtin_sqrt| / ")


@dataclass
class Loop:
    """Statements whose views all have this shape. One that starts with a product has that product's three axes."""

    shape: tuple[int, ...]
    statements: list[Statement]

    @property
    def product(self) -> Statement | None:
        return self.statements[0] if self.statements[0].kind == "product" else None

    def has(self, *kinds: str) -> bool:
        return any(statement.kind in kinds for statement in self.statements)

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(statement.code) for statement in self.statements)

    @property
    def is_scalar(self) -> bool:
        """Whether it calls what takes one number at a time, or gathers single elements."""
        lookups = (each.sources[1].strides for each in self.statements if each.kind in ("gather", "scatter"))
        return self.has("scan") or self.mentions(ONE_AT_A_TIME) or any(strides and strides[-1] for strides in lookups)

    def accesses(self) -> Iterator[tuple[View, bool, bool]]:
        """Each view, whether it is written, and whether each position touches only its own element of it."""
        for each in self.statements:
            yield each.target, True, each.kind in ("map", "gather", "product")
            for number, view in enumerate(each.sources):
                if view.buffer is not POSITION:
                    yield view, False, not (each.kind == "product" or (each.kind == "gather" and number == 0))

    def reshaped(self, shape: tuple[int, ...]) -> list[Statement]:
        """The statements over axes that split ours."""
        if shape == self.shape:
            return self.statements
        ours = list(zip(self.shape, inner_sizes(self.shape), strict=True))
        plan = [
            next(((axis, inner // own) for axis, (n, own) in enumerate(ours) if own <= inner < own * n), None)
            if size > 1
            else None
            for size, inner in zip(shape, inner_sizes(shape), strict=True)
        ]

        def split(view: View) -> View:
            return view._replace(shape=shape, strides=tuple(view.strides[p[0]] * p[1] if p else 0 for p in plan))

        return [
            replace(each, target=split(each.target), sources=tuple(map(split, each.sources)))
            for each in self.statements
        ]


def inner_sizes(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def as_loop(statement: Statement) -> Loop:
    """With its axes in the order of memory, and as few of them as its strides allow."""
    views = [statement.target, *statement.sources]
    if statement.kind == "product":
        target = views[0]._replace(
            strides=tuple(s * (n > 1) for n, s in zip(views[0].shape, views[0].strides, strict=True))
        )
        return Loop(target.shape, [replace(statement, target=target)])
    if statement.kind == "scan":
        return Loop(statement.target.shape, [statement])
    if statement.kind != "scatter":
        order = memory_order(views[statement.kind == "reduce"])
        views = [permuted(view, order) for view in views]
    shape: list[int] = []
    columns: list[tuple[int, ...]] = []
    for size, strides in zip(views[0].shape, zip(*[view.strides for view in views], strict=True), strict=True):
        if size > 1 and columns and columns[-1] == tuple(size * stride for stride in strides):
            shape[-1], columns[-1] = shape[-1] * size, strides
        elif size > 1:
            shape.append(size)
            columns.append(strides)
    target, *sources = (
        view._replace(shape=tuple(shape), strides=tuple(column[number] for column in columns))
        for number, view in enumerate(views)
    )
    return Loop(tuple(shape), [replace(statement, target=target, sources=tuple(sources))])


def joined(first: Loop, second: Loop) -> Loop | None:
    """One loop that does the work of both, if that gives the same results and is likely to be faster."""
    size = math.prod(first.shape)
    if size != math.prod(second.shape) or len(first.statements) + len(second.statements) > MOST_STATEMENTS:
        return None
    if first.has("scatter", "scan") or second.has("scatter", "scan", "product"):
        return None
    if second.has("gather") and any(each.failure for each in first.statements):  # an index is checked before its use
        return None
    if first.product and second.has("reduce"):
        return None
    others = second if first.is_scalar else first
    if size >= SMALL and first.is_scalar != second.is_scalar and (first.product or others.mentions(COSTLY)):
        return None
    cuts = sorted({size, *inner_sizes(first.shape), *inner_sizes(second.shape)}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(cuts))
    if first.product and shape != tuple(each for each in first.shape if each > 1):
        return None
    shape = first.shape if first.product else shape
    loop = Loop(shape, [*first.reshaped(shape), *second.reshaped(shape)])
    by_buffer: dict[Buffer, list[tuple[View, bool, bool]]] = {}
    for access in loop.accesses():
        by_buffer.setdefault(access[0].buffer, []).append(access)
    for uses in by_buffer.values():
        in_step = len(uses) == 1 or all(own and view == uses[0][0] for view, _, own in uses)
        if not in_step and any(written for _, written, _ in uses):
            return None
    return loop


def sweep(loops: Sequence[Loop], forward: bool) -> list[Loop]:
    """Move each loop up to the nearest one that it must not pass, and join the two if they can be."""
    done: list[Loop] = []
    last_use: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    for loop in loops if forward else reversed(loops):
        accesses = list(loop.accesses())
        place = max((last_use if written else last_write).get(view.buffer, -1) for view, written, _ in accesses)
        both = place >= 0 and (joined(done[place], loop) if forward else joined(loop, done[place]))
        if both:
            done[place] = both
        else:
            place = len(done)
            done.append(loop)
        for view, written, _ in accesses:
            last_use[view.buffer] = max(last_use.get(view.buffer, -1), place)
            if written:
                last_write[view.buffer] = place
    return done if forward else done[::-1]


def fuse(statements: Sequence[Statement]) -> list[Loop]:
    """Users move up to where their values are made, and then what is left moves down to where it is used."""
    return sweep(sweep([as_loop(statement) for statement in statements], forward=True), forward=False)
