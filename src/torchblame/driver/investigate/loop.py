"""The one loop that asks a table of questions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.model.decisions.kinds import Kind

T = TypeVar("T")


@dataclass(frozen=True)
class Question(Generic[T]):
    ask: Callable[[Experiments, FailingRun], T | FailingRun | None]
    """Returns a conclusion, a narrower failing run, or nothing. It raises InconclusiveError to end the search."""
    about: Kind | None = None
    """It is not asked if the user's `--only` leaves this out."""
    then: Sequence["Question[T]"] = ()
    """If there are any, the narrower run is for these alone. Otherwise it is for all the questions that follow."""
    settles: bool = False
    """Whether its conclusion, or its `then`, rules out the questions that follow."""


def conclusions(
    questions: Sequence[Question[T]], experiments: Experiments, run: FailingRun
) -> Iterator[tuple[T, FailingRun]]:
    """Yields each conclusion, with the run that it is about. A question costs probes only when it is reached."""
    for question in questions:
        if question.about and not experiments.scope.includes(question.about):
            continue
        answer = question.ask(experiments, run)
        if answer is None:
            continue
        if not isinstance(answer, FailingRun):
            yield answer, run
        elif question.then:
            yield from conclusions(question.then, experiments, run.narrowed_to(answer))
        else:
            run = run.narrowed_to(answer)
            continue
        if question.settles:
            return


def first_conclusion(questions: Sequence[Question[T]], experiments: Experiments, run: FailingRun) -> T:
    """Returns the first conclusion of a table whose last question always has one."""
    return next(conclusions(questions, experiments, run))[0]
