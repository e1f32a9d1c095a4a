"""Which of several true explanations is the answer? Many switches cure one bug."""

from collections.abc import Iterable, Iterator

from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.failing_run import FailingRun


def ranked(rivals: Iterable[tuple[Cause, FailingRun]]) -> Iterator[Cause]:
    """Yields causes of one failure, the best first. The answer is the first whose switch fires in the whole run.

    1. The more specific mechanism wins. That is the order of the table of questions, and within the question about
       layers it is the kind that the compiler applies last. So a rival is asked for only when all before it are spent.
    2. A cause whose switch also throws that of another kind comes right after that other, and is its condition. A
       static size has a function traced anew for each value, and that alone would cure a missing guard.
    3. What the whole run was seen to need, such as compiled autograd, is a condition of a cause of any other kind.
    """
    waiting: list[Cause] = []
    for cause, run in rivals:
        cause = cause.needing(need for need in run.needs if need.kind is not cause.kind)
        if cause.gives_way_to:
            waiting.append(cause)
            continue
        triggers = [each for each in waiting if each.gives_way_to is cause.kind]
        waiting = [each for each in waiting if each not in triggers]
        yield cause.needing(decision for each in triggers for decision in each.decisions)
        yield from triggers
    yield from waiting
