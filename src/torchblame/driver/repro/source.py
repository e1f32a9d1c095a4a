"""Shrinks the script itself, for a failure that no single captured call shows.

A candidate keeps every line where it was, so its decisions keep their names.
"""

import ast
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from torchblame.driver.repro.shrinking import NoReproError, chunks
from torchblame.model.programs.program import Disguise
from torchblame.model.programs.reach import HARMLESS_MODULES, REACHING_OUT
from torchblame.model.protocol.probing import Variant
from torchblame.model.source import Source

_BODIES = ("body", "orelse", "finalbody")
_Node = TypeVar("_Node", bound=ast.AST)


def read_script(path: Path) -> str:
    """Returns the text of a script that merely computes, and raises NoReproError for any other.

    No other is safe to take apart, since half a statement can do what the whole would not.
    """
    try:
        with tokenize.open(path) as file:
            text = file.read()
        tree = ast.parse(text)
    except (OSError, UnicodeDecodeError, SyntaxError) as error:
        raise NoReproError(f"the script cannot be read: {error}") from error
    for node in ast.walk(tree):
        paths = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        paths = [f"{node.module}.{path}" for path in paths] if isinstance(node, ast.ImportFrom) else paths
        words = {word for path in paths for word in path.split(".")} | {getattr(node, "id", "")}
        words |= {getattr(node, "attr", "")} - {"eval", "input"}
        foreign = {path.partition(".")[0] for path in paths} - HARMLESS_MODULES
        if found := foreign or words & REACHING_OUT:
            raise NoReproError(f"the script does not stand alone: it uses {min(found)}")
    return text


def variant_of(text: str, path: Path, devices: tuple[str, ...], original: str, timeout: float) -> Variant:
    lines = enumerate(original.split("\n"), 1)
    sources: dict[int, tuple[Source, ...]] = {n: (Source(str(path), n, line.strip()),) for n, line in lines}
    return Variant(text, path.name, Disguise(sources), devices=devices, timeout=timeout, is_the_job=True)


def earlier_returns(text: str) -> Iterator[str]:
    """Yields scripts in which a function stops early and returns a variable, or its sum in place of a loss."""
    tree = ast.parse(text)
    trains = any(node.attr == "backward" for node in _all(ast.Attribute, tree))
    endings = ("", ".sum()") if trains else ("",)
    for function in _all(ast.FunctionDef, tree):
        *body, last = function.body
        assigned = [(index, node) for index, node in enumerate(body) if isinstance(node, ast.Assign)]
        for index, node in assigned if isinstance(last, ast.Return) and last.value else ():
            if isinstance(target := node.targets[0], ast.Name):
                skipped = [(each, "pass") for each in body[index + 1 :]]
                for ending in endings:
                    yield from _edited(text, [*skipped, (last, f"return {target.id}{ending}")])


def fewer_statements(text: str) -> Iterator[str]:
    tree = ast.parse(text)
    # A `while` with a part of its body gone may never end.
    looping = {inner for node in _all(ast.While, tree) for inner in ast.walk(node)}
    for body in (getattr(node, name, None) for node in ast.walk(tree) if node not in looping for name in _BODIES):
        statements = [node for node in body if _may_go(node)] if isinstance(body, list) else []
        for chunk in chunks(statements[::-1]):
            yield from _edited(text, [(node, "pass") for node in chunk])


def simpler_expressions(text: str) -> Iterator[str]:
    """Yields scripts in which a call or an operation gives way to an operand, or a loop loses one of its values."""
    for function in _all(ast.FunctionDef, ast.parse(text)):
        for statement in (node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.Return))):
            for node in ast.walk(statement):
                for operand in _operands(node):
                    yield from _edited(text, [(node, f"({ast.unparse(operand)})")])
    for loop in _all(ast.For, ast.parse(text)):
        values = loop.iter.elts if isinstance(loop.iter, (ast.List, ast.Tuple)) else []
        for dropped in values if len(values) > 1 else ():
            kept = ast.List([value for value in values if value is not dropped])
            yield from _edited(text, [(loop.iter, ast.unparse(kept))])


def tidied(text: str, title: str) -> str:
    """Returns the script under this title, without the gaps that edits left, and with the usual blank lines."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        for name in _BODIES:
            if isinstance(body := getattr(node, name, None), list):
                kept = [each for each in body if not isinstance(each, ast.Pass) and not _is_docstring(each)]
                setattr(node, name, kept or ([ast.Pass()] if body and name == "body" else []))
    lines, previous = [f'"""{title}"""'], ""
    for statement in tree.body:
        kind = "definition" if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) else "statement"
        kind = "import" if isinstance(statement, (ast.Import, ast.ImportFrom)) else kind
        if "definition" in (kind, previous):
            lines += ["", ""]
        elif kind != previous:
            lines.append("")
        lines.append(ast.unparse(statement).replace(":\n\n", ":\n"))
        previous = kind
    return "\n".join(lines) + "\n"


def _all(kind: type[_Node], tree: ast.AST) -> Iterator[_Node]:
    """Yields the nodes of this type, at any depth."""
    return (node for node in ast.walk(tree) if isinstance(node, kind))


def _may_go(node: ast.stmt) -> bool:
    """Whether a statement may be removed. A seed stays: without it a script could fail every trial, yet pass later."""
    return not isinstance(node, ast.Pass) and not (isinstance(node, ast.Expr) and "seed(" in ast.unparse(node))


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _operands(node: ast.AST) -> list[ast.expr]:
    found: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        found = [node.left, node.right]
    elif isinstance(node, ast.UnaryOp):
        found = [node.operand]
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        found = [node.value]
    elif isinstance(node, ast.Call):
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        is_method = receiver is not None and ast.unparse(receiver).partition(".")[0] not in ("torch", "F", "nn", "self")
        found = [receiver] if receiver and (is_method or isinstance(receiver, (ast.Call, ast.BinOp))) else node.args[:1]
    elif isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Load):
        found = node.elts
    return [operand for operand in found if not isinstance(operand, (ast.Constant, ast.Starred))]


def _edited(text: str, edits: Sequence[tuple[ast.AST, str]]) -> Iterator[str]:
    """Yields the text with these nodes replaced and what is then unused removed, unless a name is left undefined."""
    try:
        edited = _replaced(text, edits)
        while unused := list(_unused(ast.parse(edited))):
            edited = _replaced(edited, [(node, "pass") for node in unused])
        if _undefined(ast.parse(edited)) <= _undefined(ast.parse(text)):
            yield edited
    except SyntaxError:
        return


def _replaced(text: str, edits: Sequence[tuple[ast.AST, str]]) -> str:
    lines = text.encode().split(b"\n")
    for node, new in sorted(edits, key=lambda edit: _span(edit[0]), reverse=True):
        first, start, last, end = _span(node)
        filler = b"\n" * (last - first)
        middle = new.encode() + filler if isinstance(node, ast.stmt) else b"(" + new.encode() + filler + b")"
        lines[first - 1 : last] = (lines[first - 1][:start] + middle + lines[last - 1][end:]).split(b"\n")
    return b"\n".join(lines).decode()


def _span(node: ast.AST) -> tuple[int, int, int, int]:
    assert isinstance(node, (ast.stmt, ast.expr))
    first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
    return first, node.col_offset, node.end_lineno or first, node.end_col_offset or 0


def _unused(tree: ast.Module) -> Iterator[ast.stmt]:
    """Yields the imports, plain definitions and assignments in functions whose names nothing reads."""
    read = _loaded(tree)
    for node in tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            bound = (alias.asname or alias.name.partition(".")[0] for alias in node.names)
            if read.isdisjoint(bound) and "." not in node.names[0].name:
                yield node
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and not node.decorator_list and node.name not in read:
            yield node
        else:
            for function in _all(ast.FunctionDef, node):
                for each in function.body:
                    target = each.targets[0] if isinstance(each, ast.Assign) else None
                    if isinstance(target, ast.Name) and target.id not in _loaded(function):
                        yield each


def _loaded(tree: ast.AST) -> set[str]:
    return {node.id for node in _all(ast.Name, tree) if isinstance(node.ctx, ast.Load)}


def _undefined(tree: ast.Module) -> set[str]:
    bound = {getattr(node, "name", None) or getattr(node, "arg", None) for node in ast.walk(tree)}
    bound |= {node.asname or node.name.partition(".")[0] for node in _all(ast.alias, tree)}
    bound |= {node.id for node in _all(ast.Name, tree) if isinstance(node.ctx, ast.Store)}
    return _loaded(tree) - bound
