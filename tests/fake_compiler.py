"""A compiler that is only a list of decisions, and a bug that is a formula over those that are on."""

from msgspec.structs import replace

from torchblame.driver.investigate.experiments import Experiments
from torchblame.driver.investigate.job.questions import find_cause, investigate
from torchblame.driver.investigate.scope import Scope
from torchblame.model.checks.comparison import Difference, DifferenceKind, Judgement, Tally, Value, ValueRole
from torchblame.model.decisions.decision import Decision
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import COMPARED, STORED_ENTRIES, Caches, Rung, Watch
from torchblame.model.decisions.settings import SETTINGS
from torchblame.model.failure import Ending, Failure
from torchblame.model.programs.capture import Capture
from torchblame.model.programs.program import Identity, Program
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Progress, StoppedError
from torchblame.model.source import Source

WRONG = Failure(Ending.EXCEPTION, "AssertionError", "train.py:9")
CRASH = Failure(Ending.SIGNAL, "SIGSEGV")

_FIRST_RUNG = {
    Kind.GUARDS: Rung.DYNAMO,
    Kind.SHAPE: Rung.DYNAMO,
    Kind.GRAPH: Rung.DYNAMO,
    Kind.OP: Rung.DYNAMO,
    Kind.SETTING: Rung.DYNAMO,
    Kind.CACHE: Rung.DYNAMO,
    Kind.DECOMPOSITION: Rung.DECOMPOSITION,
    Kind.PARTITIONER: Rung.DECOMPOSITION,
    Kind.CSE: Rung.DECOMPOSITION,
}


def decisions(kind, count, name=None):
    return [
        Decision(kind, f"{kind.value}:{i}", name or f"{kind.value}{i}", (f"op{i}",), (Source("train.py", i + 1),))
        for i in range(count)
    ]


TYPICAL = [
    *decisions(Kind.GRAPH, 1),
    *decisions(Kind.OP, 20),
    *(setting.decision() for setting in SETTINGS),
    *(Decision(Kind.CACHE, f"cache:{i}", f"cache{i}") for i in range(2)),
    *decisions(Kind.DECOMPOSITION, 15),
    *decisions(Kind.PARTITIONER, 1),
    *decisions(Kind.PASS, 12),
    *decisions(Kind.PATTERN, 3),
    *decisions(Kind.LOWERING, 40),
    *decisions(Kind.FUSION, 8),
    *decisions(Kind.VECTORIZATION, 6),
]


class FakeCompiler:
    """`bug` is given the ids that are on, and the request. It returns a Failure, an Outcome, or just true or false."""

    def __init__(self, bug, known=TYPICAL, width=1, most_probes=None):
        self.bug, self.known, self.width, self.most_probes = bug, known, width, most_probes
        self.outcomes = {}

    @property
    def count(self):
        return len(self.outcomes)

    def run(self, requests, hold=False):
        for request in requests:
            if request not in self.outcomes:
                if self.count == self.most_probes:
                    raise StoppedError("the time budget ran out")
                self.outcomes[request] = self._outcome(request)
        return [self.outcomes[request] for request in requests]

    def stand_by(self):
        pass

    def expect(self, plan):
        pass

    def _outcome(self, request):
        plan, order = request.plan, list(Rung)
        off, on = set(plan.off), set(plan.on)
        met = [
            decision
            for decision in self.known
            if order.index(plan.rung) >= order.index(_FIRST_RUNG.get(decision.kind, Rung.INDUCTOR))
            and (decision.kind is not Kind.CACHE or plan.caches is not Caches.OFF)
        ]
        allowed = {d.id: d for d in met if d.id not in off and (d.kind not in plan.closed or d.id in on)}
        result = self.bug(set(allowed), request)
        if isinstance(result, Outcome):
            return result
        return Outcome(
            failure=result if isinstance(result, Failure) else WRONG if result else None,
            decisions=tuple(allowed.values()),
            refused=(*(decision.id for decision in met if decision.id not in allowed), *off & {STORED_ENTRIES}),
            called_compile=True,
            backends=("inductor",) if met else (),
            fresh=request.fresh,
            seconds=1.0,
        )

    def diagnose(self, repeat=1, **scope):
        self.experiments = Experiments(self, Progress(), Scope(**{"culprit_only": True, **scope}), repeat)
        diagnosis, self.explanation = investigate(find_cause, self.experiments)
        return diagnosis


def needs(*terms):
    """A bug that shows when all the decisions of any one term are on."""
    return lambda on, request: any(set(term.split()) <= on for term in terms)


FAULT = Difference("model", 151, Value(ValueRole.OUTPUT, "0"), DifferenceKind.VALUES, Judgement.FAULT)
ROUNDING = replace(FAULT, judgement=Judgement.ROUNDING, distance=1e-6)
CAPTURE = Capture(
    torch="2.13.0",
    call=151,
    failure=Failure.of(FAULT),
    program=Program(Identity("model@train.py:1#0", "model"), (), (), (), ()),
    tensor_bytes=0,
)


class ComparingCompiler(FakeCompiler):
    """`wrong` is a formula for a wrong result, which shows only to a comparison. `bug` is the script's own check."""

    tensors = ("tensors.pt",)

    def __init__(self, wrong, bug=lambda on, request: False, tally=None, captures=True, seconds=1.0, **options):
        super().__init__(bug, **options)
        self.wrong, self.tally, self.captures, self.seconds = wrong, tally or Tally(compared=151), captures, seconds

    def name_of(self, variant):
        return "replay"

    def width_of(self, variant):
        return self.width

    @property
    def runs_of_the_script(self):
        return sum(not request.variant for request in self.outcomes)

    def _outcome(self, request):
        outcome = replace(super()._outcome(request), seconds=self.seconds)
        if Watch.EAGER not in request.plan.watch:
            return outcome
        if not self.wrong({decision.id for decision in outcome.decisions}, request):
            return replace(outcome, tally=self.tally)
        capture = CAPTURE if self.captures and request.plan == COMPARED else None
        return replace(outcome, failure=CAPTURE.failure, tally=replace(self.tally, fault=FAULT), capture=capture)
