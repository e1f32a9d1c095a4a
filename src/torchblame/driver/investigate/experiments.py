"""Puts plans to the test: repeats them, judges the outcomes, and notices contradictions."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchblame.debug_log import log
from torchblame.driver.investigate.failing_run import FailingRun
from torchblame.driver.investigate.findings import Findings
from torchblame.driver.investigate.scope import Scope
from torchblame.driver.search.answer import Answer, Ask
from torchblame.driver.search.repeats import passes_needed
from torchblame.model.checks.kernels import KernelError, first_wrong
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.plan import Plan, Rung
from torchblame.model.diagnosis import RungResult
from torchblame.model.protocol.held import HeldPart, HeldProbe
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Prober, Progress, Request, Variant


class InconclusiveError(Exception):
    """The evidence does not allow a verdict."""

    def __init__(self, reason: str, *advice: str) -> None:
        super().__init__(reason)
        self.advice = advice


@dataclass
class _Latest:
    findings: Findings


class Experiments:
    """Runs plans on one workload, and gathers the findings. Those of `on` add to the same findings."""

    def __init__(
        self,
        prober: Prober,
        progress: Progress,
        scope: Scope,
        repeat: int = 1,
        variant: Variant | HeldProbe | None = None,
    ) -> None:
        self.prober, self.progress, self.scope, self.repeat = prober, progress, scope, repeat
        self._latest = _Latest(Findings())
        self._variant, self._name = variant, prober.name_of(variant) if variant else ""
        self.settings_tried: dict[str, bool] = {}
        """By id: whether flipping it was part of a cure, or was seen to cure nothing."""
        self.met: dict[str, Decision] = {}
        """The decisions of every run that failed, by id."""
        self._told: set[str] = set()
        self.fresh_only = False
        """Set when a short cut has been seen to change the result."""
        self.kernels: tuple[KernelError, ...] = ()
        """How far each kernel was from right. That only orders the probes."""
        self.announce_cure: Callable[[Plan], None] = lambda plan: None
        """Is told of a plan that will probably turn out to be the whole cure."""
        self._known: dict[tuple[Plan, bool], Outcome] = {}
        self._attempts: Counter[tuple[Plan, bool]] = Counter()
        self.failures = 0
        """How many runs have failed."""
        self._runs_of_failing_plans = 0

    @property
    def width(self) -> int:
        return self.prober.width_of(self._variant) if self._variant else self.prober.width

    @property
    def divergence(self) -> KernelError | None:
        return first_wrong(self.kernels)

    @property
    def more_repeats(self) -> int:
        return 8 if self.repeat == 1 else 2 * self.repeat

    @property
    def if_flaky(self) -> str:
        return f"If the script fails only now and then, run again with --repeat {self.more_repeats}."

    @property
    def is_held(self) -> bool:
        return isinstance(self._variant, HeldProbe)

    @property
    def can_retrace(self) -> bool:
        """Whether Dynamo's decisions are made again in each probe."""
        return not isinstance(self._variant, HeldProbe) or self._variant.part is not HeldPart.GRAPH

    @property
    def only_traces(self) -> bool:
        """Whether each probe traces one held frame, and runs nothing."""
        return isinstance(self._variant, HeldProbe) and self._variant.part is HeldPart.FRAME

    @property
    def exports_again(self) -> bool:
        """Whether each probe exports one held module again."""
        return isinstance(self._variant, HeldProbe) and self._variant.part is HeldPart.EXPORT

    @property
    def findings(self) -> Findings:
        return self._latest.findings

    def record(self, findings: Findings) -> None:
        self._latest.findings += findings

    def note(self, text: str) -> None:
        self.record(Findings(notes=(text,)))

    def learn(self, text: str) -> None:
        self.record(Findings(learned=(text,)))

    def record_rung(self, rung: Rung, outcome: Outcome) -> None:
        if not outcome.void:
            self.record(Findings(ladder=(RungResult(rung, outcome.passed, str(outcome.failure or "")),)))

    def record_stop(self, stop: BaseException) -> None:
        """Records what ended a question that came after the proof."""
        log.debug("A further question was cut short.", exc_info=stop)
        self.record(Findings(interrupted=isinstance(stop, KeyboardInterrupt)))

    def forget_the_call(self, dead_end: Exception) -> None:
        log.debug("The search on one call was given up.", exc_info=dead_end)
        self._latest.findings = self.findings.without_the_call(dead_end)

    def aside(self, findings: Findings, scope: Scope | None = None) -> "Experiments":
        """Returns the same experiments with findings of their own, for a search that may come to nothing."""
        aside = copy.copy(self)
        aside._latest, aside.scope = _Latest(findings), scope or self.scope
        return aside

    def tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.progress.tell(text)

    def on(self, variant: Variant | HeldProbe) -> "Experiments":
        """Returns experiments whose probes run this variant of the original workload."""
        experiments = Experiments(self.prober, self.progress, self.scope, self.repeat, variant)
        experiments.settings_tried, experiments.fresh_only = self.settings_tried, self.fresh_only
        experiments.met, experiments._told, experiments._latest = self.met, self._told, self._latest
        return experiments

    def run_each(self, trials: Sequence[tuple[Variant, Plan]]) -> list[Outcome]:
        """Runs variants of the workload side by side, each with the repeats of `run`."""
        names = [self.prober.name_of(variant) for variant, _ in trials]
        outcomes: dict[int, Outcome] = {}
        for attempt in range(self.repeat):
            open_ = [index for index in range(len(trials)) if index not in outcomes or outcomes[index].passed]
            requests = [Request(trials[index][1], attempt, self.fresh_only, names[index]) for index in open_]
            outcomes.update(zip(open_, self.prober.run(requests), strict=True))
        return list(outcomes.values())

    def run(self, plans: Sequence[Plan], *, fresh: bool = False, hold: bool = False) -> list[Outcome]:
        """Returns, for each plan, the first of its repeats that does not pass, or else the last. None runs twice."""
        keys = [self._key(plan, fresh) for plan in plans]
        new = [key for key in dict.fromkeys(keys) if key not in self._known]
        self._known.update(zip(new, self._repeat(new, [self.repeat] * len(new), hold), strict=True))
        return [self._known[key] for key in keys]

    def knows(self, plan: Plan) -> bool:
        return self._key(plan, False) in self._known

    def run_ahead(self, plan: Plan, later: Sequence[Plan]) -> None:
        """Runs `plan`, and gives workers that would be idle meanwhile the runs that will probably be wanted next."""
        if self.repeat > 1 or self.width == 1 or self.knows(plan):
            return
        attempts = self._attempts.copy()
        requests = [self._next(self._key(each, False)) for each in (plan, *later)]
        self._attempts = attempts
        self.prober.run(requests)

    def take_for(self, plan: Plan, outcome: Outcome) -> None:
        """Takes the outcome of a probe that compiled the same, and merely recorded more, for that of `plan`."""
        self._known.setdefault(self._key(plan, False), outcome)

    def once(self, plans: Sequence[Plan]) -> list[Outcome]:
        """Runs each plan with no repeats, for what it records and not for whether it passes."""
        return self.prober.run([Request(plan, fresh=self.fresh_only, variant=self._name) for plan in plans])

    def hold_anew(self, plan: Plan) -> Outcome:
        return self._repeat([self._key(plan, True)], [self.repeat], hold=True)[0]

    def rerun(self, plans: Sequence[Plan], *, fresh: Sequence[Plan] = ()) -> list[Outcome]:
        """Runs plans anew, with as many repeats as it takes to rule out luck. A plan named twice is run twice.

        Those in `fresh` come first, and get one run each, as a user would start it.
        """
        times = 1 if self.repeat == 1 else max(self.repeat, passes_needed(self.failures, self._runs_of_failing_plans))
        keys = [*(self._key(plan, True) for plan in fresh), *(self._key(plan, False) for plan in plans)]
        return self._repeat(keys, [1] * len(fresh) + [times] * len(plans))

    def failing_run(self, plan: Plan) -> FailingRun:
        """Returns the run of a plan that is known to fail."""
        return FailingRun(plan, self.run([plan])[0])

    def still_failing(self, run: FailingRun, plan: Plan) -> FailingRun | None:
        """Returns the run of the plan, if it fails as `run` does."""
        return self.failing_run(plan) if self.answer(run, plan) is Answer.FAILS else None

    def answers(self, run: FailingRun, plans: Sequence[Plan]) -> list[Answer]:
        return [run.judge(plan, outcome) for plan, outcome in zip(plans, self.run(plans), strict=True)]

    def answer(self, run: FailingRun, plan: Plan) -> Answer:
        return self.answers(run, [plan])[0]

    def asker(self, run: FailingRun, plan_for: Callable[[frozenset[str]], Plan]) -> Ask[str]:
        """Returns the function that the search calls with sets of decision ids."""
        return lambda sets: self.answers(run, [plan_for(ids) for ids in sets])

    def flaky(self, sign: str) -> InconclusiveError:
        return InconclusiveError(
            f"the probes contradict each other: {sign}",
            f"The failure seems to come and go. Add --repeat {self.more_repeats} to try each plan that often.",
        )

    def _key(self, plan: Plan, fresh: bool) -> tuple[Plan, bool]:
        return plan, fresh or self.fresh_only or plan.is_as_launched

    def _repeat(self, keys: Sequence[tuple[Plan, bool]], times: Sequence[int], hold: bool = False) -> list[Outcome]:
        seen: list[list[Outcome]] = [[] for _ in keys]
        while open_ := [i for i, runs in enumerate(seen) if len(runs) < times[i] and all(run.passed for run in runs)]:
            share = max(1, self.width // len(open_))
            batch = [i for i in open_ for _ in range(min(share, times[i] - len(seen[i])))]
            for i, outcome in zip(batch, self.prober.run([self._next(keys[i]) for i in batch], hold=hold), strict=True):
                seen[i].append(outcome)
                self.met |= {decision.id: decision for decision in outcome.decisions if outcome.failure}
        for runs in seen:
            if failures := sum(run.failure is not None for run in runs):
                self.failures += failures
                self._runs_of_failing_plans += len(runs)
        return [next((run for run in runs if not run.passed), runs[-1]) for runs in seen]

    def _next(self, key: tuple[Plan, bool]) -> Request:
        self._attempts[key] += 1
        return Request(key[0], self._attempts[key] - 1, key[1], self._name)
