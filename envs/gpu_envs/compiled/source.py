"""Rewrite a simulator's methods and helpers as functions of one copy, which draw from that copy's stream."""

import ast
import builtins
import contextlib
import inspect
import linecache
import random
import sys
import types
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import EnvError, suggest
from . import draws
from .simulator import FILLERS, CompiledEnv

COPY, UNKNOWN = "_gpu_copy", object()
LIBRARIES = {"numpy", "numba", "scipy", "torch", "pandas", *sys.stdlib_module_names}


class Place(NamedTuple):
    file: str
    line: int

    def error(self, cause: str) -> EnvError:
        return EnvError(f"{cause}\n  {self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}")


def parsed(text: str, **parts: Any) -> Any:
    """A list of statements, in which each of these names stands for that node."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        for name in node._attributes:  # so that it gets the place of the user's code
            delattr(node, name)
    return Filler().visit(tree).body


def expression(text: str, **parts: Any) -> Any:
    return parsed(text, **parts)[0].value


def definition_of(function: Any) -> ast.FunctionDef:
    """With the line numbers of its file."""
    try:
        lines, first = inspect.getsourcelines(function.__code__)
    except OSError:
        raise EnvError(f"Compiling {function.__qualname__} needs its source: put it in a file or a notebook.") from None
    indented = lines[0][0].isspace()
    node: Any = None if function.__name__ == "<lambda>" else ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    if node is None:
        raise Place(function.__code__.co_filename, first).error("A lambda cannot be compiled: write it with def.")
    return ast.increment_lineno(node.body[0] if indented else node, first - 1 - indented)


class Program:
    """The functions that a simulator's `work` reaches. Each takes the copy first, and is given to `finish`."""

    def __init__(self, simulator: CompiledEnv, finish: Callable[[Any], Any] = lambda function: function) -> None:
        self.simulator, self.finish = simulator, finish
        self.functions: dict[tuple[Any, ...], Any] = {}
        self.mentions: dict[str, Place] = {}
        """Where each attribute is first assigned, or else first read."""
        self.assigned: set[str] = set()

    def rewriter(self, *given: Any) -> "Rewriter":
        return Rewriter(self, *given)

    def function(self, function: Any, is_method: bool = True, bound: Mapping[str, Any] | None = None) -> Any:
        """None while it is being rewritten. `bound` are arguments that become its constants, such as a function."""
        key = function, is_method, *((name, id(getattr(x, "__func__", x))) for name, x in (bound or {}).items())
        if key not in self.functions:
            self.functions[key] = None
            self.functions[key] = self.finish(self.rewriter(function, is_method, bound or {}).rewritten())
        return self.functions[key]

    def users_functions(self) -> list[Any]:
        return [function for function, *_ in self.functions if not function.__module__.startswith(__package__)]


class Rewriter(ast.NodeTransformer):
    """Changes only calls, so the result is still Python, with the simulator itself as the copy."""

    def __init__(self, program: Program, function: Any, is_method: bool, bound: Mapping[str, Any]) -> None:
        self.program, self.function, self.tree = program, function, definition_of(function)
        self.is_ours = function.__module__.startswith(__package__)
        self.names = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        own = self.tree.args.posonlyargs or self.tree.args.args
        self.self_name = own.pop(0).arg if is_method else None
        own.insert(0, ast.arg(COPY))
        for parameter in (each for each in own + self.tree.args.kwonlyargs if each.arg in bound):
            self.names[parameter.arg] = bound[parameter.arg]
        self.locals = {node.arg for node in ast.walk(self.tree) if isinstance(node, ast.arg)} - bound.keys()
        self.bound = bound
        self.locals |= {x.name for x in ast.walk(self.tree) if isinstance(x, ast.FunctionDef) and x is not self.tree}
        self.locals |= {x.id for x in ast.walk(self.tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        self.line = self.tree.lineno

    def rewritten(self) -> Any:
        tree, function = self.tree, self.function
        tree.decorator_list, tree.returns, tree.args.defaults = [], None, []
        tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
        for node in ast.walk(tree.args):
            vars(node).update({"annotation": None} if isinstance(node, ast.arg) else {})
        if self.self_name and function.__name__ in FILLERS:
            self.require_filling()
        self.name_constants()
        module = ast.fix_missing_locations(ast.Module([self.transformed(tree)], []))
        for parameter in (each for each in ast.walk(tree.args) if getattr(each, "arg", None) in self.bound):
            parameter.arg = f"_gpu_unused_{parameter.arg}"  # type: ignore[attr-defined]
        for node in ast.walk(module):  # new nodes span their children's lines
            vars(node).update({"end_lineno": None, "end_col_offset": None} if node._attributes else {})
        exec(compile(module, function.__code__.co_filename, "exec", dont_inherit=True), self.names, made := {})  # type: ignore[var-annotated]
        made[tree.name].__defaults__, made[tree.name].__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return made[tree.name]

    def transformed(self, tree: ast.FunctionDef) -> Any:
        return self.generic_visit(tree)

    def name_constants(self) -> None:
        """A local name for an object, as in `rng = self.np_random`, is that object."""
        stores = [x.id for x in ast.walk(self.tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        for index, node in enumerate(self.tree.body):
            match node:
                case ast.Assign([ast.Name(name)], value) if stores.count(name) == 1 and self.is_object(value):
                    self.names[name], self.tree.body[index] = self.value_of(value), ast.copy_location(ast.Pass(), node)
                    self.locals.remove(name)

    def is_object(self, node: Any) -> bool:
        """A constant that compiled code cannot hold in a variable."""
        value = self.value_of(node)
        is_data = isinstance(value, int | float | str | None | np.generic | np.ndarray | list) or type(value) is tuple
        return not (is_data or value is UNKNOWN or value is self.program.simulator)

    def require_filling(self) -> None:
        """An array that is made and returned would leave the real one as it was."""
        given = [each.arg for each in self.tree.args.args[1:]]
        for node in ast.walk(self.tree):
            rebinds = isinstance(node, ast.Assign) and any(ast.unparse(each) in given for each in node.targets)
            if len(given) != 1 or rebinds or (isinstance(node, ast.Return) and node.value and node in self.tree.body):
                self.line, name = getattr(node, "lineno", self.line), self.function.__name__
                self.refuse(f"{name}(self, out) must fill the array that it is given, as in `out[0] = x`.")

    @property
    def place(self) -> Place:
        return Place(self.function.__code__.co_filename, self.line)

    def refuse(self, cause: str) -> NoReturn:
        raise self.place.error(cause)

    def visit(self, node: Any) -> Any:
        self.line = line = getattr(node, "lineno", self.line)
        new = super().visit(node)
        for each in new if isinstance(new, list) else [new]:
            if isinstance(each, ast.stmt | ast.expr) and not hasattr(each, "lineno"):
                each.lineno, each.col_offset = line, 0
        return new

    def named(self, value: Any) -> ast.Name:
        """A new global."""
        self.names[name := f"_gpu_{len(self.names)}"] = value
        return ast.Name(name, ast.Load())

    def is_self(self, node: Any) -> bool:
        return isinstance(node, ast.Name) and node.id in (self.self_name, COPY)

    def is_state(self, name: str) -> bool:
        return name in self.program.assigned

    def value_of(self, node: Any) -> Any:
        """What an expression is known to be before any step: a global, a constant, or an entry or attribute of one."""
        simulator = self.program.simulator
        if self.is_self(node):
            return simulator
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in self.locals:
                return self.names.get(name, getattr(builtins, name, UNKNOWN))
            case ast.Call(ast.Name("super"), []):
                return super(self.names["__class__"], simulator)
            case ast.Attribute(owner, name) if self.is_self(owner) and (self.is_state(name) or self.getter(name)):
                return UNKNOWN
            case ast.Attribute(owner, name) if not isinstance(value := self.value_of(owner), np.ndarray | list):
                return UNKNOWN if value is UNKNOWN else getattr(value, name, UNKNOWN)
            case ast.Subscript(owner, key) if isinstance(value := self.value_of(owner), Mapping):
                return value.get(self.value_of(key), UNKNOWN)
            case ast.Subscript(owner, ast.Constant(int(index))) if isinstance(value := self.value_of(owner), tuple):
                return value[index] if index < len(value) else UNKNOWN
            case ast.Call(ast.Name("len"), [given]) if isinstance(value := self.value_of(given), Sized):
                return len(value)
        return UNKNOWN

    def getter(self, name: str) -> Any:
        found = getattr(type(self.program.simulator), name, None)
        return found.fget if isinstance(found, property) else None

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Name(COPY, node.ctx) if self.is_self(node) else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if self.is_self(node.value):
            if self.getter(node.attr) and isinstance(node.ctx, ast.Load):
                return self.call(self.getter(node.attr), True, [], [])
            self.note(node.attr, isinstance(node.ctx, ast.Store))
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        whole: Any = node
        while isinstance(whole, ast.Subscript):
            whole = whole.value
        if isinstance(node.ctx, ast.Store) and isinstance(whole, ast.Attribute) and self.is_self(whole.value):
            self.note(whole.attr, assigns=True)
        return self.generic_visit(node)

    def note(self, name: str, assigns: bool) -> None:
        program = self.program
        if name not in program.mentions or (assigns and name not in program.assigned):
            program.mentions[name] = self.place
        program.assigned |= {name} if assigns else set()

    def visit_If(self, node: Any) -> Any:
        """`work` has branches for what only some simulators have."""
        if self.is_ours and self.value_of(node.test) is False:
            return [ast.Pass()]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        called = self.value_of(node.func)
        owner = getattr(called, "__self__", None)
        if isinstance(owner, np.random.Generator | np.random.RandomState | random.Random):
            return self.draw(node, draws.OF_PYTHON if isinstance(owner, random.Random) else draws.OF_NUMPY, called)
        function = getattr(called, "py_func", getattr(called, "__func__", called))
        if not isinstance(function, types.FunctionType) or function.__module__.partition(".")[0] in LIBRARIES:
            return self.generic_visit(node)
        if owner is not None and owner is not self.program.simulator:
            self.refuse("A method of another object cannot be compiled: make it a function, or one of the simulator's.")
        passes_self = owner is None and bool(node.args) and self.is_self(node.args[0])
        return self.call(function, owner is not None or passes_self, node.args[passes_self:], node.keywords)

    def call(self, function: Any, is_method: bool, args: list[Any], keywords: list[Any]) -> ast.Call:
        names = list(inspect.signature(function).parameters)[is_method:]
        given = dict(zip(names, args, strict=False)) | {each.arg: each.value for each in keywords}
        bound = {name: self.value_of(node) for name, node in given.items() if self.is_object(node)}
        args = [ast.Constant(0) if self.is_object(each) else each for each in args]
        keywords = [ast.keyword(each.arg, ast.Constant(0)) if each.arg in bound else each for each in keywords]
        if (rewritten := self.program.function(function, is_method, bound)) is None:
            self.refuse(f"{function.__name__} calls itself, which cannot be compiled: write a loop.")
        args = [ast.Name(COPY, ast.Load()), *map(self.visit, args)]
        return ast.Call(self.named(rewritten), args, list(map(self.visit, keywords)))

    def options_in(self, node: Any) -> Any:
        """As a sequence of one type."""
        if isinstance(count := self.value_of(node), int | np.integer):
            return self.named(np.arange(count))
        if ast.unparse(node).startswith("len("):
            return expression("arange(count)", arange=self.named(np.arange), count=node)
        with contextlib.suppress(ValueError):
            return self.named(np.array(ast.literal_eval(node)))
        return node

    def draw(self, node: ast.Call, known: Mapping[str, Any], method: Any) -> Any:
        if not (function := known.get(name := method.__name__)):
            self.refuse(f"Compiled code cannot draw with {name}(). {suggest(name, known)}")
        parameters = list(inspect.signature(function).parameters)[1:]
        count = 1 if function is draws.choice else len(parameters)
        args = [ast.Tuple(each.elts, ast.Load()) if isinstance(each, ast.List) else each for each in node.args]
        args, sizes = args[:count], args[count:] + [each.value for each in node.keywords if each.arg == "size"]
        keywords = [each for each in node.keywords if each.arg != "size"]
        too_many = len(sizes) > (known is draws.OF_NUMPY) and name not in ("rand", "randn")
        if too_many or any(each.arg not in parameters for each in keywords):
            self.refuse(f"In compiled code, {name}() takes only {', '.join([*parameters, 'and a size'])}.")
        if function is draws.choice and args:
            args[0] = self.options_in(args[0])
        one = self.call(function, True, args, keywords)
        if not sizes:
            return one
        size = self.visit(sizes[0] if len(sizes) == 1 else ast.Tuple(sizes, ast.Load()))
        parts = {"array": self.named(np.array), "empty": self.named(np.empty), "one": one, "size": size}
        return expression("array([one for _ in range(empty(size).size)]).reshape(size)", **parts)
