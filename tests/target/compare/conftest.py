import pytest
import torch

from torchblame.model.checks.comparison import Checking
from torchblame.model.decisions.plan import Rung
from torchblame.target.compare import EagerChecker
from torchblame.target.decisions.rungs import backend_for


class Bench:
    """Compiles functions under one Checker. `swap` plants a difference: it maps an op of the graph to its stand-in."""

    def __init__(self, **options):
        self.faults = []
        self.checker = EagerChecker(Checking(**options), self.faults.append)

    def compile(self, function, swap=None, *, aot=False, inner=None, **options):
        def planted(gm, example_inputs):
            for module in gm.modules():
                for node in module.graph.nodes:
                    if node.op == "call_function":
                        node.target = (swap or {}).get(node.target, node.target)
                module.recompile()
            return backend_for(Rung.AOT_AUTOGRAD, {})(gm, example_inputs) if aot else gm.forward

        name = getattr(function, "__name__", type(function).__name__)
        return torch.compile(function, backend=self.checker.backend(inner or planted, name), **options)

    @property
    def tally(self):
        return self.checker.tally

    @property
    def fault(self):
        (fault,) = self.faults
        return fault

    def assert_clean(self, compared=1, backward=0):
        tally = self.tally
        assert (self.faults, tally.first_undecided, tally.skipped, tally.backward_skipped) == ([], None, (), ())
        assert tally.omissions == ()
        assert (tally.compared, tally.backward_compared) == (compared, backward)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def bench_with():
    return Bench
