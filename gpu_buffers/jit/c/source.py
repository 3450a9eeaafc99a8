"""A loop as a C function, and how the runtime cuts it into tasks."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from ..trace import Buffer, View
from .fusion import COSTLY, Loop
from .statements import FROM_BF16, LANES, POSITION, TO_BF16, TYPES, Statement, permuted

PARAMETERS = "char **p, const f32 *tile, long batch, long row, long row_end, long column, long column_end"
SHORT_AXIS = 8
CACHED_BYTES, ROWS_AHEAD = 2**19, 16
# As in runtime.c: the floats in a tile, and multiples of its block of registers on every processor.
TILE, BLOCK_ROWS, BLOCK_COLUMNS = 16384, 6, 64
TILE_SIDE = 256
# The least work that repays handing it to another thread, about 10 µs: multiplications, and values loaded or stored.
SHARED_PRODUCT, SHARED_LOOP = 2**18, 2**15


class Kernel(NamedTuple):
    body: str
    pointers: list[View]
    numbers: list[int]
    """The fields of the runtime's `Call`, from `shared` on."""
    loop: Loop


def loaded(loop: Loop) -> set[Buffer]:
    """What it must read from memory, as it has not computed it."""
    known: set[View] = set()
    buffers = set()
    for statement in loop.statements:
        buffers |= {view.buffer for view in statement.sources if view not in known}
        known.add(statement.target)
    return buffers


def share(whole: int, parts: int, multiple: int = 1) -> int:
    """The least multiple of which that many cover the whole."""
    return -(-whole // (parts * multiple)) * multiple


def tiling(batch: int, rows: int, columns: int, depth: int, threads: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the tiles. Tall ones repay packing the right factor, but all threads need work."""
    down = 1 if rows <= TILE_SIDE else share(rows, TILE_SIDE - BLOCK_ROWS)
    widest = min(TILE // min(rows, TILE_SIDE), TILE_SIDE) // BLOCK_COLUMNS * BLOCK_COLUMNS
    across = share(columns, widest)
    while True:
        height, width = min(rows, share(rows, down, BLOCK_ROWS)), share(columns, across, BLOCK_COLUMNS)
        tasks = batch * share(rows, height) * share(columns, width)
        even = tasks % threads == 0 and (threads == 1 or columns <= width or columns % width == 0)
        if even or tasks >= 4 * threads or height * width * depth < 2 * SHARED_PRODUCT:
            return height, width, tasks
        if width > BLOCK_COLUMNS and 2 * width >= height and columns % (2 * BLOCK_COLUMNS) == 0:
            across += 1
        elif height > 2 * BLOCK_ROWS:
            down += 1
        else:
            return height, width, tasks


class Writer:
    """Writes the statements of one loop. A value stays in a variable, and is stored only if its buffer is `wanted`."""

    def __init__(self, loop: Loop, wanted: Container[Buffer], threads: int) -> None:
        self.loop, self.wanted, self.threads = loop, wanted, threads
        self.pointers: list[View] = []
        self.values: dict[View, str] = {}
        self.unrounded: dict[str, str] = {}  # for a variable of bfloat16, that of float32 which it was made from
        # Lines before, in and after the innermost.
        self.before: list[str] = []
        self.inside: list[str] = []
        self.after: list[str] = []
        self.clauses: list[str] = []
        self.stores: dict[View, str] = {}
        self.shape = loop.shape or (1,)
        self.order = list(range(len(self.shape)))
        self.vectorises = not loop.is_scalar
        self.in_lanes = False

    def kernel(self) -> Kernel:
        bounds, numbers = self.plan_product(self.loop.product) if self.loop.product else self.plan_loop()
        self.inner = self.order[-1]
        self.loops = loops = [
            f"for (long i{axis} = {bounds[axis][0]}; i{axis} < {bounds[axis][1]}; i{axis}++) {{" for axis in self.order
        ]
        for statement in self.loop.statements:
            if statement.kind != "product":
                self.write(statement)
        for view, value in self.stores.items():
            if view.buffer in self.wanted:
                self.inside.append(f"{self.element(view)} = {value};")
        innermost = [self.pragma(), loops[-1], *self.inside, "}"]
        if self.in_lanes:
            stretches = f"for (long first = 0; first < {self.shape[self.inner]}; first += {LANES}) {{"
            index = f"long i{self.inner} = first + lane;"
            innermost = [stretches, self.pragma(), over_lanes(LANES), index, *self.inside, "}}"]
        lines = [
            *(f"{TYPES[view.dtype]} *p{number} = (void *)p[{number}];" for number, view in enumerate(self.pointers)),
            "int failed = 0;",
            *loops[:-1],
            *self.before,
            *innermost,
            *self.after,
            "}" * len(loops[:-1]),
            "return failed;",
        ]
        return Kernel("\n".join(lines), self.pointers, numbers, self.loop)

    def pragma(self) -> str:
        """For the innermost loop. Vectors that are filled lane by lane repay only costly arithmetic."""
        if self.shape[self.inner] < SHORT_AXIS:
            return f"#pragma GCC unroll {SHORT_AXIS}" * (math.prod(self.shape) >= 256 and len(self.inside) <= 12)
        strides = [view.strides[self.inner] for view in self.pointers[2 * bool(self.loop.product) :]]
        contiguous = 2 * sum(stride > 1 for stride in strides) <= sum(stride == 1 for stride in strides)
        if self.vectorises and (contiguous or self.loop.mentions(COSTLY)):
            return f"#pragma omp simd {' '.join(dict.fromkeys(self.clauses))}"
        return ""

    def plan_loop(self) -> tuple[list[tuple[object, object]], list[int]]:
        loop, shape = self.loop, self.shape
        if shape[-1] < SHORT_AXIS <= max(shape) and self.vectorises and loop.mentions(COSTLY):
            self.order.sort(key=lambda axis: axis == shape.index(max(shape)))
        bounds: list[tuple[object, object]] = [(0, size) for size in shape]
        work = math.prod(shape) * (
            len({view for view, _, _ in loop.accesses() if view.buffer in self.wanted}) + 3 * loop.mentions(COSTLY)
        )
        tasks = min(work // SHARED_LOOP, 4 * self.threads, shape[0]) if self.threads > 1 else 1
        # Tasks may not add to one sum. Nor may cutting an axis change the order of a sum along it.
        if tasks < 2 or loop.has("scatter", "scan") or any(not each.target.strides[0] for each in loop.statements):
            return bounds, [0, 1, 1, 1, 1, 1, *[0] * 9]
        bounds[0], multiple = ("row", "row_end"), 32 if self.order[-1] == 0 else 1
        step = share(shape[0], tasks, multiple)
        return bounds, [1, share(shape[0], step), shape[0], step, 1, 1, *[0] * 9]

    def plan_product(self, product: Statement) -> tuple[list[tuple[object, object]], list[int]]:
        left, right = product.sources
        # Columns fill the lanes of a register, so a product with few of them is made transposed.
        if right.shape[2] < min(SHORT_AXIS, left.shape[1]):
            left, right, self.order = permuted(right, (0, 2, 1)), permuted(left, (0, 2, 1)), [0, 2, 1]
        (batch, rows, depth), columns = left.shape, right.shape[2]
        row_step, column_step, tasks = tiling(batch, rows, columns, depth, self.threads)
        _, down, across = self.order
        bounds: dict[int, tuple[object, object]] = {0: ("batch", "batch + 1"), down: ("row", "row_end")}
        if columns <= column_step:
            bounds[across] = 0, columns
        else:
            bounds[across] = "column", "column_end" if columns % column_step else f"column + {column_step}"
        self.pointers += [left, right]
        self.inside.append(f"f32 t = tile[(i{down} - row) * {column_step} + i{across} - column];")
        self.values[product.target] = self.stores[product.target] = "t"
        alone = batch * rows * columns * (depth + 8) < 2 * SHARED_PRODUCT
        numbers = [tasks, rows, row_step, columns, column_step, depth, column_step, *left.strides, *right.strides]
        numbers.append(int(left.dtype == torch.int32))
        return [bounds[axis] for axis in range(3)], [int(not alone), *numbers]

    def pointer(self, view: View) -> str:
        first = 2 * bool(self.loop.product)
        if view not in self.pointers[first:]:
            self.pointers.append(view)
        return f"p{self.pointers.index(view, first)}"

    def element(self, view: View, further: str = "") -> str:
        terms = [f"i{axis} * {stride}" for axis, stride in enumerate(view.strides) if stride and view.shape[axis] > 1]
        index = " + ".join([*terms, *[further] * bool(further)]) or "0"
        return f"({index})" if view.buffer is POSITION else f"{self.pointer(view)}[{index}]"

    def moves(self, view: View) -> bool:
        return bool(view.strides and view.strides[self.inner])

    def next_name(self) -> str:
        return f"v{len(self.before) + len(self.inside)}"

    def variable(self, lines: list[str], dtype: torch.dtype, code: str) -> str:
        name = self.next_name()
        lines.append(f"{'i32' if dtype == torch.bool else TYPES[dtype]} {name} = {code};")
        return name

    def value(self, view: View) -> str:
        if view not in self.values:
            lines = self.inside if self.moves(view) else self.before
            self.values[view] = self.variable(lines, view.dtype, self.element(view))
        return self.values[view]

    def write(self, statement: Statement) -> None:
        kind, target, sources = statement.kind, statement.target, statement.sources
        if kind == "gather":
            words = [self.element(sources[0], self.value(sources[1]))]
            self.vectorises &= not self.moves(sources[1])
            self.prefetch(*sources)
        else:
            words = [self.value(view) for view in sources]
        if statement.failure:
            self.inside.append(f"failed |= {statement.failure.condition.format(*words)};")
            self.clauses.append("reduction(|: failed)")
        if statement.code == TO_BF16:
            self.unrounded[self.next_name()] = words[0]
        if statement.code == FROM_BF16 and words[0] in self.unrounded:
            self.values[target] = self.stores[target] = self.unrounded[words[0]]
            return
        if kind in ("map", "gather"):
            self.values[target] = self.stores[target] = self.variable(
                self.inside, target.dtype, statement.code.format(*words)
            )
            return
        if kind == "scan":
            own = self.variable(self.before, torch.float64 if target.dtype.is_floating_point else target.dtype, "0")
            self.stores[target] = own
        elif kind == "scatter":
            own = self.element(target, words[1])
            self.vectorises &= not self.moves(sources[1])
        else:
            own = self.accumulator(statement)
        self.inside.append(f"{own} = {statement.code.format(*words, own=own)};")

    def prefetch(self, table: View, offsets: View) -> None:
        """Ask for a later row of a large table while this one is copied."""
        if (
            table.buffer.nbytes < CACHED_BYTES
            or self.order != [0, 1]
            or offsets.strides != (1, 0)
            or table.strides != (0, 1)
        ):
            return
        later = f"{self.pointer(offsets)}[MIN(i0 + {ROWS_AHEAD}, {self.shape[0] - 1})]"
        for byte in range(0, min(self.shape[1] * table.dtype.itemsize + 63, 512), 64):
            self.before.append(f"__builtin_prefetch((char *)({self.pointer(table)} + {later}) + {byte});")

    def accumulator(self, statement: Statement) -> str:
        """A sum along the innermost axis stays in a variable. Any other is kept in its place, set by the first term."""
        target, outer = statement.target, [axis for axis in self.order[:-1] if not statement.target.strides[axis]]
        element = self.element(target)
        first = " && ".join(f"i{axis} == 0" for axis in outer) or "1"
        if self.moves(target):
            self.before.append(f"if ({first}) {self.loops[-1]} {element} = {statement.initial}; }}")
            return element
        if target.dtype.is_floating_point and self.shape[self.inner] % LANES == 0:
            return self.lanes(statement, f"{first} ? {statement.initial} : {element}")
        own = self.variable(self.before, target.dtype, f"{first} ? {statement.initial} : {element}")
        self.after.append(f"{element} = {own};")
        if statement.initial == "0" and "+" in statement.code:
            self.clauses.append(f"reduction(+: {own})")
        elif target.dtype.is_floating_point:
            self.vectorises = False  # OpenMP's own max and min may drop a NaN
        else:
            self.clauses.append(f"reduction({statement.code[:3].lower()}: {own})")
        return own

    def lanes(self, statement: Statement, so_far: str) -> str:
        """Each lane has a result of its own, and those are joined in pairs. OpenMP would join them one by one."""
        self.in_lanes, name, simd = True, self.next_name(), "#pragma omp simd\n"
        own, dtype = f"{name}[lane]", statement.target.dtype
        self.before.append(
            f"{TYPES[dtype]} {name}[{LANES}];\n{simd}{over_lanes(LANES)} {own} = {statement.initial}; }}"
        )
        for half in (LANES >> shift for shift in range(1, LANES.bit_length())):
            joined = statement.code.format(f"{name}[lane + {half}]", own=own)
            self.after.append(f"{simd}{over_lanes(half)} {own} = {joined}; }}")
        self.after.append(
            f"{self.element(statement.target)} = {statement.code.format(f'{name}[0]', own=f'({so_far})')};"
        )
        return own


def over_lanes(count: int) -> str:
    return f"for (long lane = 0; lane < {count}; lane++) {{"


def translation_unit(header: str, bodies: Sequence[tuple[str, str]]) -> str:
    return "\n".join([header, *(f"int {name}({PARAMETERS}) {{\n{body}\n}}" for name, body in bodies)]) + "\n"
