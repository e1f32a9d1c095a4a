"""Picks out of a script the statements that change torch, and those that they depend on.

This goes by the text, so it can miss some. A replay that lacks one does not fail as the script did, and is not used.
A statement that is run out of its context must do no harm, so one that reaches outside the process is left behind.
"""

import ast
import builtins
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torchblame.model.programs.program import Statement
from torchblame.model.programs.reach import HARMLESS_MODULES, REACHING_OUT
from torchblame.model.source import Source

_INTERNAL = re.compile(
    r"torch\.(_inductor|_dynamo|_functorch|_decomp|_refs|_prims|_meta_registrations|_library|_ops|_C|library)\b"
    r"|torch\.(set_default_device|set_flush_denormal|ops\.load_library)\b"
    r"|torch\.ops\..*\.(py_impl|py_kernels|_dispatch_cache)\b|torch\.utils\.cpp_extension\b"
)
_ABOUT_THE_RUN = re.compile(
    r"torch\.(compile|_dynamo\.(optimize|explain|export|reset|disable|graph_break|utils|testing|compiled_autograd)"
    r"|_dynamo\.(decorators\.)?(maybe_)?mark_\w+|_inductor\.(metrics|utils\.run_and_get\w+)|library\.opcheck)\b"
)
_SETTING = re.compile(r"torch\.(_inductor|_dynamo|_functorch)\.config\b")
_VARIABLE = re.compile(r"environ.*(TORCH(?!_COMPILE_BACKEND)|TRITON|ATEN|OMP_|MKL_|DNNL_|CUDA|CUBLAS|CXX)")
_PATCHABLE = re.compile(r"torch\.(_higher_order_ops|_subclasses|utils\._triton)\b|triton\.")
"""Calling these changes nothing, but assigning to them does."""
_CONTAINED = re.compile(
    r"(os\.environ|os\.getenv|os\.path|unittest\.mock|torch\.ops|torch\.utils\.cpp_extension|re"
    r"|triton\.(language\.constexpr|Config|autotune|heuristics|jit|cdiv|next_power_of_2))\b"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PATCHES = "patches"


@dataclass(frozen=True)
class _Piece:
    node: ast.stmt
    text: str
    line: int
    binds: frozenset[str]
    reads: frozenset[str]


def slice_setup(file: str, text: str, running: Collection[int], wanted: Collection[str] = ()) -> list[Statement]:
    """Returns the statements that change torch or define `wanted`. `running` are the file's lines on the stack."""
    pieces = list(_executed(ast.parse(text), text.split("\n"), running))
    reader = _NameReader(pieces)
    kept = {index for index, piece in enumerate(pieces) if reader.changes_torch(piece) and reader.is_contained(piece)}
    needs = [(name, len(pieces)) for name in wanted] + [need for index in kept for need in _needs(pieces, index)]
    while needs:
        name, before = needs.pop()
        index = next((i for i in reversed(range(before)) if name in pieces[i].binds), None)
        # `import a.b` and `import a.c` both bind `a`.
        imports = [i for i in range(before) if isinstance(pieces[i].node, ast.Import) and name in pieces[i].binds]
        for found in {*imports, index} - {None, *kept}:
            if found is not None and not reader.runs_the_model(pieces[found]) and reader.is_contained(pieces[found]):
                kept.add(found)
                needs += _needs(pieces, found)
    while stranded := _unresolved(pieces, kept):
        kept -= stranded
    statements = [Statement(pieces[i].text, Source(file, pieces[i].line)) for i in sorted(kept)]
    if any(statement.text.startswith(f"{_PATCHES}.enter_context(") for statement in statements):
        return [Statement("import contextlib"), Statement(f"{_PATCHES} = contextlib.ExitStack()"), *statements]
    return statements


def _unresolved(pieces: Sequence[_Piece], kept: set[int]) -> set[int]:
    """Returns the kept statements that read a name whose definition was left out."""
    bound = {*dir(builtins), "__file__", *(name for index in kept for name in pieces[index].binds)}
    return {i for i in kept if not isinstance(pieces[i].node, _DEFINITIONS) and not pieces[i].reads <= bound}


def _needs(pieces: Sequence[_Piece], index: int) -> list[tuple[str, int]]:
    """Returns each name that a statement reads, with the index to look before. A function may read later names."""
    before = len(pieces) if isinstance(pieces[index].node, _DEFINITIONS) else index
    return [(name, limit) for name in pieces[index].reads for limit in {index, before}]


def _executed(module: ast.Module, lines: list[str], running: Collection[int]) -> Iterator[_Piece]:
    """Yields the statements that have run, as if they all stood at the top level."""
    entered = [node for node in module.body if isinstance(node, _DEFINITIONS) and _holds(node, running)]
    yield from _before(module.body, lines, running)
    for definition in entered:
        for function in ast.walk(definition):
            if isinstance(function, ast.FunctionDef) and _holds(function, running):
                yield from _before(function.body, lines, running)


def _before(body: list[ast.stmt], lines: list[str], running: Collection[int]) -> Iterator[_Piece]:
    for node in body:
        if isinstance(node, _DEFINITIONS) or not _holds(node, running):
            yield _piece(node, lines)
            continue
        for item in node.items if isinstance(node, ast.With) else ():
            entering = ast.parse(f"{_PATCHES}.enter_context({ast.unparse(item.context_expr)})").body[0]
            yield _Piece(entering, ast.unparse(entering), node.lineno, frozenset(), _reads(item.context_expr))
        for name in ("body", "orelse", "finalbody"):
            if any(_holds(inner, running) for inner in getattr(node, name, ())):
                yield from _before(getattr(node, name), lines, running)
        return


def _holds(node: ast.stmt, running: Collection[int]) -> bool:
    return any(node.lineno <= line <= (node.end_lineno or 0) for line in running)


def _piece(node: ast.stmt, lines: list[str]) -> _Piece:
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    text = textwrap.dedent("\n".join(lines[first - 1 : node.end_lineno]))
    try:
        is_faithful = [ast.dump(each) for each in ast.parse(text).body] == [ast.dump(node)]
    except SyntaxError:
        is_faithful = False
    return _Piece(node, text if is_faithful else ast.unparse(node), first, frozenset(_binds(node)), _reads(node))


def _text_of(node: ast.AST) -> str:
    return str(node.value) if isinstance(node, ast.Constant) else ""


def _binds(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, (ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _binds(child)


def _reads(node: ast.AST) -> frozenset[str]:
    """Returns the free names of the node."""
    if isinstance(node, ast.Name):
        return frozenset([node.id] if isinstance(node.ctx, ast.Load) else [])
    names = frozenset[str]().union(*map(_reads, ast.iter_child_nodes(node)))
    if isinstance(node, (ast.FunctionDef, ast.Lambda)):
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        own |= {name for inner in node.body for name in _binds(inner)} if isinstance(node.body, list) else set()
        own -= {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        return (names - own).union(*map(_reads, [node.args, *getattr(node, "decorator_list", ())]))
    own = {name for loop in getattr(node, "generators", ()) for name in _binds(loop.target)}
    return names - own


class _NameReader:
    """Resolves a script's names to paths in torch, to tell what each statement does."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self._paths: dict[str, str] = {}
        self._imported: set[str] = set()
        self._functions = {piece.node.name: piece.node for piece in pieces if isinstance(piece.node, _DEFINITIONS)}
        for piece in pieces:
            for node in ast.walk(piece.node):
                if isinstance(node, ast.Import):
                    self._imported |= {alias.name.partition(".")[0] for alias in node.names}
                    self._paths |= {alias.asname: alias.name for alias in node.names if alias.asname}
                elif isinstance(node, ast.ImportFrom):
                    self._imported.add(str(node.module).partition(".")[0])
                    self._paths |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
            self._follow(piece)

    def changes_torch(self, piece: _Piece) -> bool:
        return not self.runs_the_model(piece) and (self._acts(piece.node, set()) or bool(_VARIABLE.search(piece.text)))

    def is_contained(self, piece: _Piece) -> bool:
        """Whether it stays in the process. It may call other libraries only for a decorator or a value for torch."""
        node = piece.node
        goes_into_torch = isinstance(node, (ast.Assign, ast.Expr)) and self._acts(node, set(self._functions))
        spared = set(ast.walk(node)) if goes_into_torch or isinstance(node, ast.FunctionDef) else set()
        for call in (each for each in self._run_by(node, set()) if isinstance(each, ast.Call)):
            words = re.findall(r"\w+", path := self._path(call.func))
            is_foreign = bool(words) and words[0] in self._imported - HARMLESS_MODULES and call not in spared
            if (is_foreign or REACHING_OUT.intersection(words)) and not _CONTAINED.match(path):
                return False
        return True

    def runs_the_model(self, piece: _Piece) -> bool:
        nodes = self._run_by(piece.node, set())
        return any(
            _ABOUT_THE_RUN.match(self._path(node)) for node in nodes if isinstance(node, (ast.Attribute, ast.Name))
        )

    def _follow(self, piece: _Piece) -> None:
        node = piece.node
        values = [node.value] if isinstance(node, ast.Assign) else getattr(node, "decorator_list", [])
        for path in map(self._path, values):
            is_op = path.startswith("torch.ops") and "(" not in path
            if is_op or _INTERNAL.match(path) or _ABOUT_THE_RUN.match(path):
                self._paths |= dict.fromkeys(piece.binds, path)

    def _path(self, node: ast.AST) -> str:
        """Returns the full path, such as `torch.library.custom_op().register_fake`, with aliases resolved."""
        if isinstance(node, ast.Name):
            return self._paths.get(node.id, node.id)
        if isinstance(node, ast.Attribute):
            return f"{self._path(node.value)}.{node.attr}"
        if isinstance(node, ast.Call):
            return f"{self._path(node.func)}()"
        return f"{self._path(node.value)}[]" if isinstance(node, ast.Subscript) else ""

    def _run_by(self, node: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
        """Yields the nodes that are evaluated with this one, including the script's own functions that it calls."""
        yield node
        is_deferred = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))
        for child in getattr(node, "decorator_list", ()) if is_deferred else ast.iter_child_nodes(node):
            yield from self._run_by(child, seen)
        name = getattr(getattr(node, "func", None), "id", "")
        if name in self._functions and name not in seen:
            seen.add(name)
            for inner in self._functions[name].body:
                is_constructor = isinstance(inner, ast.FunctionDef) and inner.name == "__init__"
                for each in getattr(inner, "body", ()) if is_constructor else [inner]:
                    yield from self._run_by(each, seen)

    def _acts(self, statement: ast.stmt, seen: set[str]) -> bool:
        for node in self._run_by(statement, seen):
            changed: list[ast.expr] = list(getattr(node, "decorator_list", ()))
            if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
                if _PATCHABLE.match(self._path(node)):
                    return True
                changed = [node]
            elif isinstance(node, ast.Call):
                patches = re.search(r"(setattr|patch|patch\.object|patch\.dict)$", self._path(node.func))
                if patches and node.args and _INTERNAL.match(_text_of(node.args[0])):
                    return True
                if patches and node.args and _PATCHABLE.match(self._path(node.args[0]) or _text_of(node.args[0])):
                    return True
                changed = [node.func, *node.args[:1]] if patches else [node.func]
            for path in map(self._path, changed):
                # A plain setting is carried by its value, which does not depend on how the script arrived at it.
                by_value = _SETTING.match(path) and self._functions.keys().isdisjoint(_reads(statement))
                if _INTERNAL.match(path) and not by_value and not self._is_own_op(node):
                    return True
        return False

    def _is_own_op(self, node: ast.AST) -> bool:
        """Whether this calls a function of the script's, such as a custom op. That call itself changes nothing."""
        return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in self._functions
