"""A program that was compiled in another process has no original here, and no decisions that could be switched."""

from torchblame.driver.investigate.experiments import InconclusiveError
from torchblame.model.front_ends import FrontEnd
from torchblame.model.protocol.outcome import Outcome

_RUN_THE_BUILD = (
    "Run torchblame on a script that builds it and then calls it on these inputs, in one process.",
    "If it came from a cache, empty that cache or switch it off, so that it is built in this run.",
)


def loaded_text(outcome: Outcome) -> str:
    first, more = outcome.loaded[0], len(outcome.loaded) - 1
    place = "".join(f" at {each.file}:{each.line}" for each in first.source[:1])
    rest = f" (and {more} more)" if more else ""
    return f"{first.what}{rest} was built elsewhere and only loaded{place}, so it could not be examined"


def why_unexamined(outcome: Outcome, ending: str) -> InconclusiveError | None:
    """Returns why a run that needs no compiler of this process may still be the compiler's doing."""
    if outcome.loaded:
        return InconclusiveError(f"the script {ending}, but {loaded_text(outcome)}", *_RUN_THE_BUILD)
    for reason, advice in outcome.doubts if outcome.failure else ():
        return InconclusiveError(
            f"the script {ending} with the original module in place of the exported program too. "
            f"That proves nothing, since {reason}",
            advice,
        )
    if FrontEnd.EXPORT in outcome.front_ends and not outcome.backends:
        return InconclusiveError(
            f"the script {ending}, but it never calls the program that it exports",
            "Call `program.module()` or a package of it, on inputs like the real ones. Other uses are not followed.",
        )
    return None
