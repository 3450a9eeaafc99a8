"""Rewrite a simulator for Numba: its state becomes fields of records, and everything else on `self` a constant."""

import ast
import enum
import hashlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .aliases import flattened
from .fields import FLAGS, REALS, WHOLES, Field, Layout
from .simulator import CompiledEnv
from .source import COPY, UNKNOWN, Place, Program, Rewriter, expression, parsed

REFUSED: dict[type, str] = {
    **dict.fromkeys([ast.Global, ast.Nonlocal], "Every copy would share this variable: keep it on self."),
    **dict.fromkeys([ast.Dict, ast.DictComp, ast.Set, ast.SetComp], "Use numbers, tuples or arrays for this."),
    **dict.fromkeys([ast.Import, ast.ImportFrom], "Import at the top of the file."),
    **dict.fromkeys([ast.Try, ast.With, ast.Yield, ast.Delete, ast.Match], "Write this with `if` and loops."),
    ast.NamedExpr: "Assign in a statement of its own.",
}
MAY_RAISE = (ast.Subscript, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.Call, ast.Raise, ast.Assert)
READS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
MOST_IN_A_TUPLE = 256
FILLS = (np.zeros, np.empty, np.ones, np.full)
CODE = (types.ModuleType, type, enum.Enum, np.dtype)


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


class Lowered(Program):
    """A copy is a tuple of records, one for each block. Temporary arrays add fields to the `layout`.

    `table` makes a constant array ready for the device, and `then` rewrites each function further.
    """

    def __init__(
        self,
        simulator: CompiledEnv,
        layout: Layout,
        finish: Callable[[Any], Any],
        table: Callable[[np.ndarray], Any],
        then: Callable[["Lowering"], ast.NodeTransformer] | None = None,
    ) -> None:
        super().__init__(simulator, finish)
        self.layout, self.table, self.then = layout, table, then
        self.places: list[Place] = []
        """Of the statements that may raise. A copy notes the number of the one that it is at."""
        self.wholes: dict[Place, str] = {}
        """Where a whole number is assigned to."""
        self.hash = hashlib.sha256()
        """Of all that decides the kernel."""

    def rewriter(self, *given: Any) -> Rewriter:
        return Lowering(self, *given)


class Lowering(Rewriter):
    program: Lowered
    loops = 0

    def transformed(self, tree: ast.FunctionDef) -> Any:
        returned = (each.value for each in ast.walk(tree) if isinstance(each, ast.Return) and each.value)
        # What the kernel calls once may return a temporary array. Two results of a helper would be the same memory.
        is_step = self.function is type(self.program.simulator).step
        self.escaping = {x.id for each in returned for x in ast.walk(each) if isinstance(x, ast.Name) and not is_step}
        passed_on = (x for each in ast.walk(tree) if isinstance(each, ast.Assign) for x in flattened(each.value))
        self.escaping |= {each.id for each in passed_on if isinstance(each, ast.Name) and not is_step}
        tree = self.generic_visit(tree)  # type: ignore[assignment]
        self.program.hash.update(f"{self.place}{ast.dump(tree)}{self.function.__defaults__}".encode())
        return self.program.then(self).visit(tree) if self.program.then else tree

    def is_state(self, name: str) -> bool:
        return name in self.program.layout.fields

    def field(self, name: str, ctx: ast.expr_context | None = None) -> Any:
        node = expression(f"{COPY}[{self.program.layout.fields[name].block}].{name}")
        node.ctx = ctx or node.ctx
        if self.program.layout.fields[name].block == FLAGS:  # Numba's records hold no arrays of bools
            return expression("node.view(bool)", node=node, bool=self.named(np.bool_))
        return node

    def visit(self, node: Any) -> Any:
        self.line = getattr(node, "lineno", self.line)
        if remedy := REFUSED.get(type(node)):
            self.refuse(f"Numba cannot compile this. {remedy}")
        if isinstance(node, READS) and (value := self.value_of(node)) is not UNKNOWN:
            return self.constant(node, value)
        own = [getattr(node, "test", None) or getattr(node, "iter", node)] if isinstance(node, ast.stmt) else []
        if self.is_ours or not any(isinstance(each, MAY_RAISE) for part in own for each in ast.walk(part)):
            return super().visit(node)
        self.program.places.append(self.place)
        mark = parsed(f"line = {len(self.program.places) - 1}", line=self.field("_gpu_line", ast.Store()))
        new = super().visit(node)
        return [ast.copy_location(mark[0], node), *(new if isinstance(new, list) else [new])]

    def constant(self, node: Any, value: Any) -> Any:
        text = ast.unparse(node)
        if isinstance(getattr(node, "ctx", None), ast.Store):
            self.refuse(f"Every copy would share {text}: keep what changes directly on self.")
        if value is self.program.simulator:
            self.refuse("Compiled code can pass self only as a function's first argument.")
        value = value.value if isinstance(value, enum.IntEnum) else value
        if isinstance(value, CODE) or callable(value):
            self.program.hash.update(repr(value).encode())
            return self.named(value)
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, int | float | str | None):
            return ast.Constant(value)
        try:
            array = np.array(value if isinstance(value, np.ndarray | list | tuple) else None, order="C")
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "fiub":
            self.refuse(
                f"{text} is a {type(value).__name__}, which compiled code cannot read in this way. "
                "In the constructor, make it numbers or a plain NumPy array of them."
            )
        if isinstance(value, tuple) or any(isinstance(each, tuple) for each in value[:1]):
            if array.size < MOST_IN_A_TUPLE:  # of one type, so that a variable can index it
                return ast.Constant(as_tuples(array.tolist()))
            if array.ndim > 1:
                self.refuse(f"{text} has too many tuples, which index otherwise than arrays do. Make it a NumPy array.")
        self.program.hash.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        return self.named(self.program.table(array))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not self.is_self(node.value):
            return self.generic_visit(node)
        if self.is_state(node.attr):
            return self.field(node.attr, node.ctx)
        if not (self.getter(node.attr) and isinstance(node.ctx, ast.Load)):
            self.refuse(f"self.{node.attr} has no value here: give it one in reset().")
        return super().visit_Attribute(node)

    def visit_If(self, node: Any) -> Any:
        """A constant's other branch is left out, as it may be for other types."""
        test = node.test
        value = self.value_of(test.operand if (flips := isinstance(getattr(test, "op", None), ast.Not)) else test)
        match test:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                known = self.value_of(left)
                value, flips = UNKNOWN if known is UNKNOWN else known is None, isinstance(op, ast.IsNot)
        if not isinstance(value, int | float | str | None):
            return self.generic_visit(node)
        taken = node.body if bool(value) != flips else node.orelse
        return self.visit(taken) if isinstance(node, ast.IfExp) else self.block(taken) or [ast.Pass()]

    visit_IfExp = visit_If

    def block(self, statements: list[Any]) -> list[Any]:
        return self.generic_visit(ast.Module(statements, [])).body  # type: ignore[attr-defined]

    def visit_For(self, node: Any) -> Any:
        self.loops += 1
        node = self.generic_visit(node)
        self.loops -= 1
        return node

    visit_While = visit_For

    def visit_Call(self, node: ast.Call) -> Any:
        """Numba has no `any`, its clip takes no single number, and its NumPy none of Python's types as a dtype."""
        if (called := self.value_of(node.func)) is np.clip and len(node.args) == 3:
            clipped = self.visit(node.args[0])
            for limit, bound in zip((np.maximum, np.minimum), node.args[1:], strict=True):
                if self.value_of(bound) is not None:
                    clipped = ast.Call(self.named(limit), [clipped, self.visit(bound)], [])
            return clipped
        if (called is any or called is all) and len(node.args) == 1:
            return expression(f"array(x).{called.__name__}()", array=self.named(np.asarray), x=self.visit(node.args[0]))
        for each in (*node.args, *(keyword.value for keyword in node.keywords)) if called is not isinstance else ():
            if isinstance(each, ast.Name) and any((kind := self.value_of(each)) is x for x in (int, float, bool)):
                each.id = self.named(np.dtype(kind).type).id
        return super().visit_Call(node)

    def visit_BinOp(self, node: Any) -> Any:
        sides = [self.value_of(each) for each in (node.left, node.right)]
        if any(isinstance(each, list) for each in sides):
            self.refuse("A list is compiled as an array, whose + and * mean something else: make it a NumPy array.")
        node = self.generic_visit(node)
        if isinstance(node.op, ast.Pow) and not (isinstance(sides[1], int | float) and sides[1] >= 0):
            node.left = expression("1.0 * x", x=node.left)  # to Numba, 2 ** -1 is 0
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        name = self.state_in(node.operand)
        if isinstance(node.op, ast.Invert) and name and not self.program.layout.fields[name].shape:
            self.refuse("A single bool is kept as a number, so write `not` in place of ~.")
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if isinstance(self.value_of(node.comparators[0]), bool):  # one on self is kept as a number
            node.ops[0] = {ast.Is: ast.Eq(), ast.IsNot: ast.NotEq()}.get(type(node.ops[0]), node.ops[0])  # type: ignore[arg-type]
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        """Only its line is reported."""
        return ast.Assert(self.visit(node.test))

    def visit_Raise(self, node: ast.Raise) -> Any:
        return ast.Raise(self.named(Exception))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self.generic_visit(ast.ListComp(node.elt, node.generators))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        is_slice = isinstance(node.value, ast.Subscript) and ":" in ast.unparse(node.value.slice)
        if is_slice and ast.unparse(node.target).startswith(ast.unparse(node.value.value)):  # type: ignore[attr-defined]
            node.value = expression("x.copy()", x=node.value)  # as NumPy does where the two overlap
        if not (name := self.state_in(node.target)):
            return self.generic_visit(node)
        own = ast.Name(f"_gpu_new_{name}", ast.Store())
        change = [
            *parsed("own = old", own=own, old=self.field(name)),
            ast.AugAssign(own, node.op, self.visit(node.value)),
        ]
        return change if self.program.layout.fields[name].shape else change + self.store(name)

    def visit_Assign(self, node: ast.Assign) -> Any:
        if len(node.targets) == 1 and (filling := self.without_allocation(node.targets[0], node.value)):
            return filling
        if isinstance(node.targets[0], ast.Tuple) and type(entries := self.value_of(node.value)) is tuple:
            node.value = ast.Tuple([self.named(each) for each in entries], ast.Load())  # each keeps its own type
        names: list[str] = []

        def by_way_of_a_variable(target: Any) -> Any:
            if isinstance(target, ast.Tuple | ast.List):
                return ast.Tuple(list(map(by_way_of_a_variable, target.elts)), ast.Store())
            names.extend(filter(None, [name := self.state_in(target)]))
            return ast.Name(f"_gpu_new_{name}", ast.Store()) if name else self.visit(target)

        assignment = ast.Assign(list(map(by_way_of_a_variable, node.targets)), self.visit(node.value))
        return [assignment, *(statement for name in names for statement in self.store(name))]

    def state_in(self, target: Any) -> str | None:
        is_own = isinstance(target, ast.Attribute) and self.is_self(target.value) and self.is_state(target.attr)
        return target.attr if is_own else None

    def store(self, name: str) -> list[Any]:
        """From the variable of its name. A record would cut a fraction off in silence, which `| 0` does not compile."""
        block, shape = self.program.layout.fields[name]
        if block != REALS:
            self.program.wholes[self.place] = name
        check = "" if self.is_ours else {WHOLES: " | 0", FLAGS: " | False"}.get(block, "")
        target = self.field(name, None if shape else ast.Store())
        return parsed(f"target{'[:]' * bool(shape)} = _gpu_new_{name}{check}", target=target)

    def without_allocation(self, target: Any, value: Any) -> list[Any] | None:
        """The usual ways to make a small array, as writes to one that is there. A GPU's kernel can make none."""
        called, name = self.value_of(value.func) if isinstance(value, ast.Call) else None, self.state_in(target)
        is_listed = called is np.array and value.args and "int" not in ast.unparse(value).rpartition("]")[2]
        listed = value.args[0] if is_listed else None if name else value
        is_whole = isinstance(target, ast.Subscript) and ast.unparse(target.slice) == ":"
        if isinstance(listed, ast.List | ast.Tuple) and (name or (is_whole and isinstance(target.value, ast.Name))):
            count, array = len(listed.elts), self.field(name) if name else self.visit(target.value)
            is_flat = not any(isinstance(each, ast.List | ast.Tuple | ast.Starred) for each in listed.elts)
            fits = self.program.layout.fields[name] == (REALS, (count,)) if name else count > 1
            if is_flat and fits:
                entries, values = "".join(f"x[{index}], " for index in range(count)), map(self.visit, listed.elts)
                text = f"assert x.shape[0] == {count}\n{entries} = values"
                return parsed(text, x=array, values=ast.Tuple(list(values), ast.Load()))
        if not (made := self.constant_array(called, value)):
            return None
        field, fill = made
        if isinstance(target, ast.Name) and not self.loops and target.id not in self.escaping:
            self.program.layout.fields[name := f"_gpu_{len(self.program.layout.fields)}"] = field
            return parsed(
                f"{target.id} = array\n{target.id}[:] = fill", array=self.field(name), fill=ast.Constant(fill)
            )
        if name and self.program.layout.fields[name].shape == field.shape:
            own = self.program.layout.fields[name].block
            return parsed("x[:] = fill", x=self.field(name), fill=ast.Constant(fill)) if own <= field.block else None
        return None

    def constant_array(self, called: Any, node: Any) -> tuple[Field, Any] | None:
        """The field and the entries of `np.zeros` and its kin, if all their arguments are known."""

        def known(each: Any) -> Any:
            return tuple(map(known, each.elts)) if isinstance(each, ast.Tuple) else self.value_of(each)

        if not any(called is function for function in FILLS):
            return None
        try:
            array = (np.zeros if called is np.empty else called)(
                *map(known, node.args), **{each.arg: known(each.value) for each in node.keywords}
            )
        except (TypeError, ValueError):
            return None
        field = Field.of(array)
        is_usual = array.dtype.kind == "f" or array.dtype in (np.int64, np.bool_)  # a narrow integer wraps around
        return (field, array.flat[0].item()) if field and field.shape and is_usual else None
