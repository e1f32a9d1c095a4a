"""One candidate for an op that `max_autotune` times: a template with its block sizes, or ATen. Off: it cannot win."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.decisions.triton.kernels import about
from torchblame.target.origins import numbered
from torchblame.target.patching import Patch, patches, resolve, wrapped

_SELECTION = "torch._inductor.select_algorithm"
_SIZES = re.compile(r"\b(?:BLOCK_\w+|num_warps|num_stages)=\d+")


@patches
def hook(board: Switchboard) -> Iterator[Patch]:
    virtual, extern = resolve("torch._inductor.virtualized:V"), resolve(f"{_SELECTION}:ExternKernelCaller")

    def spelled(choice: Any) -> str:
        name = f"ATen_{choice.name}" if isinstance(choice, extern) else re.sub(r"_\d+$", "", choice.name)
        return ",".join([name, *_SIZES.findall(choice.description)])

    def select(original: Callable[..., Any], cache: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
        if board.graph is None or len(choices) < 2 or (node := virtual.graph.current_node) is None:
            return original(cache, name, choices, *args, **kwargs)
        seen: Counter[str] = Counter()
        forms = {choice: numbered(spelled(choice), seen) for choice in choices}
        in_order = tuple(forms[each] for each in sorted(choices, key=lambda each: not isinstance(each, extern)))
        for choice, form in forms.items():
            decision, _ = about(board, Kind.TEMPLATE, [node], form, form.replace(",", ", ").replace("ATen_", "ATen "))
            choice.torchblame_decision = structs.replace(decision, choices=in_order)
        left = [choice for choice in choices if board.leaves_on(choice.torchblame_decision)] or choices[:1]
        chosen: list[Decision] = []
        for choice in left:
            choice.output_node = functools.partial(make, choice.output_node, choice.torchblame_decision, chosen)
        board.meet(first := left[0].torchblame_decision)  # It stands for them all if timing them ends the process.
        result = original(cache, name, left, *args, **kwargs)
        if first not in chosen:
            board.withdraw(first)
        return result

    def make(output_node: Callable[[], Any], decision: Decision, chosen: list[Decision]) -> Any:
        chosen.append(decision)
        board.meet(decision)
        return output_node()

    def finalize(original: Callable[..., Any], buffer: Any, choice: Any) -> Any:
        """Where epilogues are timed too, the scheduler chooses, and may change its mind."""
        if decision := getattr(choice, "torchblame_decision", None):
            if earlier := vars(buffer).get("torchblame_decision"):
                board.withdraw(earlier)
            vars(buffer)["torchblame_decision"] = decision
            board.meet(decision)
        return original(buffer, choice)

    yield wrapped(f"{_SELECTION}:AlgorithmSelectorCache.__call__", select, takes=("self", "name", "choices"))
    yield wrapped("torch._inductor.ir:MultiTemplateBuffer.finalize_as_triton_caller", finalize)
