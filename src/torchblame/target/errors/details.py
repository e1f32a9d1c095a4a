"""Picks out the telling part of an error: the innermost message, where torch raised it, and the op at hand."""

import ast
import linecache
import os
import re
from collections.abc import Mapping
from typing import Any

from torchblame.model.source import Owner, Source, owner, pick_sources
from torchblame.target.errors.chain import chain_of, frames_of, is_a, text_of, torchs_frames
from torchblame.target.origins import frames_in, op_name

_LONGEST_STATEMENT, _LONGEST_CALL = 160, 300
_ONLY_RAISE = ("_check", "_check_with", "unimplemented")
"""Functions of torch's that raise on their caller's behalf."""
_COMPILER_ERROR = re.compile(r"(?:fatal )?error\b.*: .*|undefined reference .*|cannot find -l.*")
_PTXAS_ERROR = re.compile(r"^ptxas\b.*?\b(?:error|fatal) *: (.*)", re.MULTILINE)
_UNDER_THE_EXCERPT = re.compile(r"^ *\^\n(.+)", re.MULTILINE)


def gist_of(error: BaseException) -> str:
    """Returns the one line that says most about a compile error. With no message, that is the statement that raised."""
    chain = chain_of(error)
    # A graph break is worded for the user, and what it wraps is Dynamo's bookkeeping.
    is_break = not is_a(error, "TorchRuntimeError", "UserError")
    breaks = [each for each in chain if is_break and is_a(each, "Unsupported")]
    inner = (breaks or chain)[-1]
    words = headline_of(inner).strip()
    if is_a(inner, "CppCompileError") and (found := _COMPILER_ERROR.search(str(getattr(inner, "output", "")))):
        words = found[0]
    if not words and (place := next(frames_of(inner), None)):
        words = _statement_at(place[0].f_code.co_filename, place[1])
    return f"{type(inner).__name__}: {words}".removesuffix(": ")


def headline_of(error: BaseException) -> str:
    """Returns the message's first line. Triton opens all its errors alike, so for those it is the complaint itself."""
    text = text_of(error)
    if type(error).__module__ == "triton.compiler.errors":
        if found := _UNDER_THE_EXCERPT.search(text):
            return found[1]
        if error.__cause__ is not None:  # It arose in a function that the kernel calls.
            return headline_of(error.__cause__)
    found = _PTXAS_ERROR.search(text)
    return f"ptxas: {found[1]}" if found else text.partition("\n")[0]


def raised_at(error: BaseException) -> str:
    """Returns the place in torch, or in what the program has plugged into it, at which the innermost error arose."""
    for frame, line in frames_of(error):
        code = frame.f_code
        whose = owner(code.co_filename)
        if code.co_name == "compile_wrapper":  # Dynamo has dropped the frames below.
            break
        if whose in (Owner.TORCH, Owner.LIBRARY, Owner.USER) and code.co_name not in _ONLY_RAISE:
            inside = code.co_filename.rpartition(f"{os.sep}torch{os.sep}")[2]
            file = os.path.join("torch", inside) if whose is Owner.TORCH else os.path.basename(code.co_filename)
            return f"{file}:{line}, in {code.co_name}"
    return ""


def call_at_hand(error: BaseException) -> tuple[Any, str] | None:
    """Returns the FX node that was being traced or lowered, and its call, such as `aten.neg(float32[u0, 18])`."""
    for values in (frame.f_locals for frame in torchs_frames(error) if frame.f_code.co_name == "run_node"):
        node: Any = values.get("n", values.get("node"))
        if is_a(node, "Node") and node.op.startswith("call"):
            # Dynamo may have erased its node by now, but its frame still has the fake arguments.
            args, kwargs = (values["args"], values["kwargs"]) if "tracer" in values else (node.args, node.kwargs)
            arguments = [*map(_argument, args), *(f"{name}={_argument(each)}" for name, each in kwargs.items())]
            return node, f"{op_name(node)}({', '.join(arguments)})"[:_LONGEST_CALL]
    return None


def lines_of(meta: Mapping[str, Any]) -> tuple[Source, ...]:
    return pick_sources(frames_in(meta.get("stack_trace") or ""))


def _argument(value: Any) -> str:
    if is_a(value, "Node"):
        value = value.meta.get("val", value.meta.get("example_value", value.name))
        return value if isinstance(value, str) else _argument(value)
    if is_a(value, "Tensor"):
        sizes = "nested" if value.is_nested else ", ".join(map(str, value.shape))
        return f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
    if isinstance(value, slice):
        ends = (value.start, value.stop, *([] if value.step is None else [value.step]))
        return ":".join("" if each is None else _argument(each) for each in ends)
    return f"[{', '.join(map(_argument, value))}]" if isinstance(value, (list, tuple)) else repr(value)


def _statement_at(file: str, line: int) -> str:
    """Returns the `assert` or `raise` on this line, with the condition of an `if` that does nothing else."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # It has been edited since it was imported.
        return ""
    for node in ast.walk(tree):
        is_guard = isinstance(node, ast.If) and len(node.body) == 1 and isinstance(node.body[0], ast.Raise)
        statement = node.body[0] if isinstance(node, ast.If) and is_guard else node
        if isinstance(statement, (ast.Assert, ast.Raise)) and statement.lineno <= line <= (statement.end_lineno or 0):
            condition = f"if {ast.unparse(node.test)}: " if isinstance(node, ast.If) else ""
            return (condition + ast.unparse(statement))[:_LONGEST_STATEMENT]
    return linecache.getline(file, line).strip()[:_LONGEST_STATEMENT]
