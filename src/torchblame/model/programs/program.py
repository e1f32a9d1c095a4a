"""One compiled call as plain data, from which a script that makes the same call can be written."""

from msgspec import Struct

from torchblame.model.front_ends import FrontEnd
from torchblame.model.source import Source


class TensorForm(Struct, frozen=True, omit_defaults=True):
    """A tensor's metadata: everything but its values."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    device: str = "cpu"


class Input(Struct, frozen=True, omit_defaults=True):
    """A value that is made before the call. A tensor with no `text` and no `base` is stored under its name."""

    name: str
    label: str = ""
    """What the user's program calls it, such as `self.up.weight`."""
    form: TensorForm | None = None
    """None for what is not a tensor."""
    text: str = ""
    """An expression that makes it. The word SHAPE in it stands for a shape."""
    cropped: bool = False
    """Whether only the leading slice of the stored tensor is used, in each dimension."""
    base: str = ""
    """The earlier input whose memory it shares."""
    conjugate: bool = False
    negative: bool = False
    requires_grad: bool = False
    computed: bool = False
    """Whether it requires grad and is not a leaf, so that the call may write to it."""
    parameter: bool = False
    symbolic: tuple[int, ...] = ()
    """The dimensions that the compiler did not take as constants. A symbolic number has (0,)."""


class Step(Struct, frozen=True, omit_defaults=True):
    name: str
    """The name of the node in Dynamo's graph, and of the variable that holds its result."""
    op: str
    text: str
    uses: tuple[str, ...] = ()
    within: tuple[str, ...] = ()
    """The context managers around it, outermost first."""
    source: tuple[Source, ...] = ()
    symbolic: tuple[int, ...] = ()
    """The dimensions of its result that the compiler did not take as constants."""
    launches: bool = False
    """Whether it launches a Triton kernel, which may write to any tensor that it uses, and checks no size or stride."""


class Statement(Struct, frozen=True, omit_defaults=True):
    """A piece of the user's own set-up, such as a custom op or a patch to the compiler."""

    text: str
    source: Source | None = None
    """Where its first line is in the user's program."""


class Identity(Struct, frozen=True):
    """What the graph was called in the user's program. A replay goes by the same names, and so do its decisions."""

    graph: str
    name: str
    definition: tuple[Source, ...] = ()
    caller: tuple[Source, ...] = ()

    @property
    def function(self) -> str:
        return self.graph.rpartition("#")[0]


class Program(Struct, frozen=True, omit_defaults=True):
    identity: Identity
    inputs: tuple[Input, ...]
    arguments: tuple[str, ...]
    """The inputs that are passed. The others are gradients, or memory that several inputs share."""
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    gradients: tuple[tuple[str, str], ...] = ()
    """For the backward pass: an output or a mutated argument, and the input that is its gradient."""
    within: tuple[str, ...] = ()
    """The context managers around the call."""
    keywords: tuple[str, ...] = ()
    """The keyword arguments of torch.compile, each as `name=value`."""
    setup: tuple[Statement, ...] = ()
    settings: tuple[str, ...] = ()
    """Statements that assign to torch's settings."""
    imports: tuple[str, ...] = ()
    """The modules that steps and settings name."""
    helpers: tuple[str, ...] = ()
    """The definitions of functions and classes that steps name."""
    generators: tuple[str, ...] = ()
    """The devices whose random state is stored, each under `random:DEVICE`."""
    helper_sources: dict[str, dict[int, tuple[Source, ...]]] = {}
    """For each helper by its name, the user's lines that its own stand for. Those count from 0."""
    front_end: FrontEnd = FrontEnd.COMPILE
    """The way into the compiler that the job took. A replay always takes torch.compile."""

    @property
    def launches(self) -> bool:
        return any(step.launches for step in self.steps)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(sorted({each.form.device for each in self.inputs if each.form}))


class Disguise(Struct, frozen=True):
    """Maps a script that was written from a program back to the user's own."""

    sources: dict[int, tuple[Source, ...]]
    function: str = ""
    identity: Identity | None = None
    steps: dict[int, tuple[str, str]] = {}
    """The name and the op of the step on each line."""
    labels: dict[str, str] = {}
    file: str = ""
    """Where the script has been put."""


class Sample(Struct, frozen=True):
    """What a value of a program was like in an eager run."""

    inputs: tuple[Input, ...]
    """The value, preceded by its base if it is a view."""
    low: float = 0.0
    high: float = 0.0
    spread: float = 0.0
    literal: str = ""
    """For a small tensor, its numbers."""
