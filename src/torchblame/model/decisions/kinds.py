"""The table of kinds: all that the rest of the program asks about a kind of decision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, Flag, auto


class Stage(str, Enum):
    """The part of the compiler that a diagnosis blames."""

    DYNAMO = "dynamo"
    AOT_AUTOGRAD = "aot_autograd"
    DECOMPOSITION = "decomposition"
    FAKE_TENSOR = "fake_tensor"
    INDUCTOR = "inductor"
    COMPILED_AUTOGRAD = "compiled_autograd"
    EXPORT = "export"


class Kind(str, Enum):
    """The kinds of decision. docs/reference/kinds.md says what switching each one off means."""

    CACHE = "cache"
    SETTING = "setting"
    COMPILED_AUTOGRAD = "compiled_autograd"
    HOOK = "hook"
    FUNCTION = "function"
    STATEMENT = "statement"
    HIGHER_ORDER_OP = "higher_order_op"
    GUARDS = "guards"
    SHAPE = "shape"
    DUCK_SIZING = "duck_sizing"
    FAKE_KERNEL = "fake_kernel"
    EXPORT = "export"
    EXPORT_OPTION = "export_option"
    SPECIALIZATION = "specialization"
    EXPORT_GUARD = "export_guard"
    BRANCH = "branch"
    INPUT_LAYOUT = "input_layout"
    BAKED_STATE = "baked_state"
    ASSERTION = "assertion"
    EXPORT_STEP = "export_step"
    GRAPH = "graph"
    OP = "op"
    LIMIT = "limit"
    BODY_OP = "body_op"
    BACKEND = "backend"
    DECOMPOSITION = "decomposition"
    PARTITIONER = "partitioner"
    CSE = "cse"
    DIRECTION = "direction"
    PASS = "pass"
    PATTERN = "pattern"
    LOWERING = "lowering"
    TEMPLATE = "template"
    VECTORIZATION = "vectorization"
    FUSION = "fusion"
    INPLACE = "inplace"
    REDUCTION = "reduction"
    TILING = "tiling"
    INDEXING = "indexing"
    BLOCK_PTR = "block_ptr"
    LAUNCH_CONFIG = "launch_config"
    TRITON_KERNEL = "triton_kernel"
    BUFFER_REUSE = "buffer_reuse"
    FALLBACK = "fallback"
    CUDAGRAPHS = "cudagraphs"
    PACKAGE = "package"
    PACKAGED_TENSOR = "packaged_tensor"

    @classmethod
    def _missing_(cls, value: object) -> "Kind | None":
        return next((kind for kind in KINDS if kind.value == value), None)

    @property
    def row(self) -> "KindRow":
        return KINDS[self]

    def has(self, trait: "Trait") -> bool:
        """Whether it has this trait, or any of a union of them."""
        return bool(trait & self.row.traits)


class Trait(Flag):
    NONE = 0
    NAMESAKES = auto()
    """One bug shows in every decision of the same name, in whichever graph."""
    NAMED_AFTER_OP = auto()
    """Its namesakes are those of the same op, whatever else its name says."""
    ANY_ONE_FAILS = auto()
    """A failure may need any one of many, such as the batch size of each input."""
    WHOLE_GRAPH = auto()
    """It is all of a graph, so others of the same name have nothing in common with it."""
    ENCLOSES = auto()
    """The compiler works inside it, so a compile error comes from the last one that was met."""
    SAME_IN_ANY_GRAPH = auto()
    """Its id does not depend on the graph."""
    FEEDS = auto()
    """Later decisions work on what it makes, so one fault in it may show in several of them."""
    COMPUTES_OPS = auto()
    """It decides how the ops of a kernel are computed. Several that fail only together usually share a cause."""
    SHAPES_LOOPS = auto()
    """It decides the form of a kernel's loops, and has the lines of all the ops in them."""
    ONE_OF_SEVERAL = auto()
    """It is one of several ways to make a kernel, and switching it off picks another that may be no safer."""
    PLACES_DATA = auto()
    """It decides which memory a kernel is given, and changes no kernel."""
    BREAKS_GRAPHS = auto()
    """Switching it off may add a graph break."""
    RECOMPILES = auto()
    """Switching it off may have a function traced many times."""
    CONFIGURES = auto()
    """Its detail is a change of configuration, which is all the workaround that it needs."""
    SELF_SUFFICIENT = auto()
    """No other decision is looked for as a condition of its failure."""
    ASSUMED = auto()
    """It is something that export assumed of the inputs. Switching it off changes only the calls that break it."""


class Lines(Enum):
    """How a culprit gets its source lines."""

    OWN = auto()
    """It has them already."""
    NARROWED = auto()
    """Unless it has exactly one, they are those of the ops that must be compiled for it to fail."""
    DEFINED_ELSEWHERE = auto()
    """The same, but always: its own line is where it is defined, and not where the result goes wrong."""
    OF_LOOP = auto()
    """If it has several, they are those of the lowerings that its loop needs in order to go wrong."""


@dataclass(frozen=True)
class Recipe:
    """How to switch a decision off with torch alone. The texts may hold its `{name}` and its first `{op}`."""

    description: str
    imports: tuple[str, ...]
    statements: tuple[str, ...]
    needs_overload: bool = False
    """Whether `{op}` must be an overload, such as `aten.add.Tensor`."""
    outside_the_key: bool = False
    """Whether torch's cache keys fail to show the change."""
    for_python_kernel: tuple[str, ...] = ()
    """Statements that come first if the decision is made by a Python-dispatcher kernel."""


@dataclass(frozen=True)
class KindRow:
    phrase: str = "{}"
    """Words for a culprit, around its name."""
    stage: Stage | None = None
    """None if the ladder must tell."""
    layer: str | None = None
    """The search switches layers off from the table's last to its first. A kind in none has a question of its own."""
    lines: Lines = Lines.OWN
    located_by_statement: bool = False
    """Whether, for a failure in Dynamo, its line is that of the first statement which must be traced."""
    traits: Trait = Trait.NONE
    where: str = ", in the {direction}graph of {graph}"
    proof: str = "fails even with every other {kind} off; passes when only {these}{alike} {are} switched off"
    plain_torch: Recipe | str | None = None
    """A workaround without torchblame: a recipe, or a setting as `--try` takes it."""
    noun: str = ""
    """What one is called, if the kind's name will not do."""
    can_switch_off: bool = True
    """False if `torchblame.switch_off` would be no less than not compiling."""


_FALLBACK_IMPORT = "from torch._inductor.lowering import make_fallback"
_FALLBACK = "make_fallback(torch.ops.{op}, warn=False, override_decomp=True)"
_FALL_BACK = Recipe(
    "let {op} fall back to its eager kernel",
    (_FALLBACK_IMPORT,),
    (_FALLBACK,),
    needs_overload=True,
    outside_the_key=True,
)
_KEEP_WHOLE = Recipe(
    "keep {op} whole, and let it fall back to its eager kernel",
    ("from torch._inductor.decomposition import decompositions", _FALLBACK_IMPORT),
    ("decompositions.pop(torch.ops.{op}, None)", _FALLBACK),
    needs_overload=True,
    outside_the_key=True,
    for_python_kernel=(
        'for key in [key for key in torch.ops.{op}.py_kernels if "Autograd" in key.name]:\n'
        "    del torch.ops.{op}.py_kernels[key]",
    ),
)
_SKIP_PASS = Recipe(
    "skip the pass {name}", ("import torch._inductor.config",), ('torch._inductor.config.disabled_passes += ",{name}"',)
)
_NO_REUSE = Recipe(
    "reuse no buffer, neither in place nor after it is freed",
    ("import torch._inductor.config",),
    ("torch._inductor.config.allow_buffer_reuse = False", "torch._inductor.config.inplace_buffers = False"),
)
_CHANGED = "fails as it is; passes with only {these} changed"
_REWRITE = Trait.NAMESAKES | Trait.FEEDS
_FORM = Trait.ONE_OF_SEVERAL | Trait.SHAPES_LOOPS | Trait.NAMESAKES
_IN_ANOTHER_FORM = "the kernel fails in this form; the same ops pass in the other, with only {these}{alike} changed"
_WITH_ANOTHER = "the kernel fails with this choice; it passes when autotuning is left only those that are right"
_CONFIGURATION = Trait.CONFIGURES | Trait.SAME_IN_ANY_GRAPH
_EXPORTS = Trait.SELF_SUFFICIENT | Trait.SAME_IN_ANY_GRAPH
_ANEW = "a call breaks this{alike}, and fails; it passes when the program is exported anew for that call's inputs"


def _of_export(phrase: str, proof: str, traits: Trait = Trait.NONE, *, can_switch_off: bool = True) -> KindRow:
    where = ", in the export of {graph}"
    return KindRow(
        phrase, Stage.EXPORT, traits=_EXPORTS | traits, where=where, proof=proof, can_switch_off=can_switch_off
    )


# In the order in which the compiler makes them.
KINDS = {
    Kind.CACHE: KindRow(lines=Lines.NARROWED, traits=_CONFIGURATION, proof=_CHANGED),
    Kind.SETTING: KindRow(
        "setting {}", lines=Lines.NARROWED, located_by_statement=True, traits=_CONFIGURATION, proof=_CHANGED
    ),
    Kind.COMPILED_AUTOGRAD: KindRow("compiled autograd's {}", proof="fails with this on; passes with only this off"),
    Kind.HOOK: KindRow(where="", can_switch_off=False),
    Kind.FUNCTION: KindRow(
        "tracing the function {}",
        traits=Trait.ENCLOSES | Trait.BREAKS_GRAPHS,
        where="",
        proof="fails when Dynamo traces {these}; passes with only {these}{alike} run eagerly",
    ),
    Kind.STATEMENT: KindRow(
        "tracing {}",
        traits=Trait.BREAKS_GRAPHS,
        proof="fails when Dynamo traces up to and including this; passes when it stops just before",
    ),
    Kind.HIGHER_ORDER_OP: KindRow("tracing the {}", traits=Trait.FEEDS, where=""),
    Kind.GUARDS: KindRow(
        located_by_statement=True,
        traits=Trait.RECOMPILES,
        where="",
        proof="fails when the compiled code is reused; passes when the function is traced anew at every call",
    ),
    Kind.SHAPE: KindRow(
        lines=Lines.DEFINED_ELSEWHERE,
        located_by_statement=True,
        traits=Trait.ANY_ONE_FAILS | Trait.RECOMPILES,
        noun="dynamic size",
    ),
    Kind.DUCK_SIZING: KindRow(
        traits=Trait.ANY_ONE_FAILS, plain_torch="fx.use_duck_shape=False", noun="sharing of a size"
    ),
    Kind.FAKE_KERNEL: KindRow(
        "fake kernel or schema of {}",
        traits=Trait.SAME_IN_ANY_GRAPH | Trait.BREAKS_GRAPHS | Trait.SELF_SUFFICIENT,
        proof="fails as it is; passes when the graph leaves out only {these}",
    ),
    Kind.EXPORT: _of_export("exporting {}", "fails exported; passes with the original module", can_switch_off=False),
    Kind.EXPORT_OPTION: _of_export("{}", _CHANGED),
    Kind.SPECIALIZATION: _of_export("specialization: {}", _ANEW, Trait.ASSUMED),
    Kind.EXPORT_GUARD: _of_export("guard: {}", _ANEW, Trait.ASSUMED),
    Kind.BRANCH: _of_export("branch that was baked in: {}", _ANEW, Trait.ASSUMED),
    Kind.INPUT_LAYOUT: _of_export(
        "assumed layout: {}",
        "a call breaks this{alike}, and fails; the same program passes on a copy with the example's strides",
        Trait.ASSUMED,
    ),
    Kind.BAKED_STATE: _of_export(
        "constants that were baked in from {}",
        "fails as it was exported; passes when it is exported again, on the same example, before each call",
        can_switch_off=False,
    ),
    Kind.ASSERTION: _of_export("runtime assertion: {}", "fails as it is; passes with only {these}{alike} taken out"),
    Kind.EXPORT_STEP: _of_export(
        "{}", "fails after this step; passes with the program as it was before", can_switch_off=False
    ),
    Kind.GRAPH: KindRow("graph of {}", traits=Trait.WHOLE_GRAPH | Trait.ENCLOSES, where=""),
    Kind.OP: KindRow(
        "compiling the op {}",
        traits=Trait.NAMESAKES | Trait.NAMED_AFTER_OP,
        proof="fails with only these ops compiled; passes with only {these}{alike} off",
    ),
    Kind.LIMIT: KindRow(
        "limit of torch's design: {}",
        traits=Trait.SELF_SUFFICIENT,
        proof="the program runs into this limit; it passes when only this{alike} is kept out of the compiled graph",
    ),
    Kind.BODY_OP: KindRow(
        "compiling the op {}",
        traits=Trait.NAMESAKES | Trait.NAMED_AFTER_OP,
        proof="fails with the other ops of the body eager; passes with only {these}{alike} eager",
    ),
    Kind.BACKEND: KindRow("custom backend {}", lines=Lines.DEFINED_ELSEWHERE, proof=_CHANGED, can_switch_off=False),
    Kind.DECOMPOSITION: KindRow(
        "decomposition of {}", Stage.DECOMPOSITION, "decompositions", traits=_REWRITE, plain_torch=_KEEP_WHOLE
    ),
    Kind.PARTITIONER: KindRow("partitioner {}", Stage.AOT_AUTOGRAD, "partitioner", Lines.NARROWED, traits=_REWRITE),
    Kind.CSE: KindRow(
        "{}",
        Stage.AOT_AUTOGRAD,
        "cse",
        Lines.NARROWED,
        traits=_REWRITE,
        plain_torch="functorch.cse=False",
        noun="graph's CSE",
    ),
    Kind.DIRECTION: KindRow(
        "Inductor on the {}", Stage.INDUCTOR, traits=Trait.WHOLE_GRAPH, where=", in the graph of {graph}", noun="graph"
    ),
    Kind.PASS: KindRow("pass {}", Stage.INDUCTOR, "rewrites", Lines.NARROWED, traits=_REWRITE, plain_torch=_SKIP_PASS),
    Kind.PATTERN: KindRow("pattern {}", Stage.INDUCTOR, "rewrites", traits=_REWRITE),
    Kind.LOWERING: KindRow(
        "lowering of {}",
        Stage.INDUCTOR,
        "lowerings",
        traits=Trait.NAMESAKES | Trait.NAMED_AFTER_OP | Trait.COMPUTES_OPS,
        plain_torch=_FALL_BACK,
    ),
    Kind.TEMPLATE: KindRow(
        "template {}, which autotuning chose",
        Stage.INDUCTOR,
        traits=_FORM,
        proof=_WITH_ANOTHER,
    ),
    Kind.VECTORIZATION: KindRow(
        "{}", Stage.INDUCTOR, "vectorization", Lines.OF_LOOP, traits=Trait.SHAPES_LOOPS, noun="loop's vectorization"
    ),
    Kind.FUSION: KindRow("{}", Stage.INDUCTOR, "fusions", traits=Trait.SHAPES_LOOPS),
    Kind.INPLACE: KindRow(
        "{}", Stage.INDUCTOR, "in-place reuse", Lines.OF_LOOP, traits=Trait.SHAPES_LOOPS, noun="in-place write"
    ),
    Kind.REDUCTION: KindRow("{}", Stage.INDUCTOR, None, Lines.OF_LOOP, traits=_FORM, proof=_IN_ANOTHER_FORM),
    Kind.TILING: KindRow("{}", Stage.INDUCTOR, None, Lines.OF_LOOP, traits=_FORM, proof=_IN_ANOTHER_FORM),
    Kind.INDEXING: KindRow("{}", Stage.INDUCTOR, None, Lines.OF_LOOP, traits=_FORM, proof=_IN_ANOTHER_FORM),
    Kind.BLOCK_PTR: KindRow("{}", Stage.INDUCTOR, None, Lines.OF_LOOP, traits=_FORM, proof=_IN_ANOTHER_FORM),
    Kind.LAUNCH_CONFIG: KindRow(
        "{}, which autotuning chose", Stage.INDUCTOR, None, Lines.OF_LOOP, traits=_FORM, proof=_WITH_ANOTHER
    ),
    Kind.TRITON_KERNEL: KindRow(
        "Triton kernel {}",
        Stage.INDUCTOR,
        traits=Trait.NAMESAKES | Trait.SAME_IN_ANY_GRAPH | Trait.SELF_SUFFICIENT,
        proof="fails as it is; passes with only {these}{alike} done as in eager, which changes no other kernel",
    ),
    Kind.BUFFER_REUSE: KindRow(
        "{}",
        Stage.INDUCTOR,
        "reuse of buffers",
        traits=Trait.NAMESAKES | Trait.ANY_ONE_FAILS | Trait.PLACES_DATA,
        proof="fails while a tensor still refers to that memory; the same kernels pass with a copy for {these}{alike}",
        plain_torch=_NO_REUSE,
    ),
    Kind.FALLBACK: KindRow(
        "uncopied result of the eager kernel of {}",
        Stage.INDUCTOR,
        traits=Trait.NAMESAKES | Trait.NAMED_AFTER_OP | Trait.PLACES_DATA,
        proof="fails when kernels read that result directly; the same kernels pass on a copy of {these}{alike}",
    ),
    Kind.CUDAGRAPHS: KindRow("{}", Stage.INDUCTOR, "CUDA graphs", Lines.NARROWED, noun="CUDA graph"),
    Kind.PACKAGE: KindRow(
        "{}",
        Stage.INDUCTOR,
        "packaging",
        Lines.DEFINED_ELSEWHERE,
        traits=Trait.SAME_IN_ANY_GRAPH,
        where=", of {graph}",
        proof="fails as a package; the same graph passes under ordinary Inductor",
        can_switch_off=False,
    ),
    Kind.PACKAGED_TENSOR: KindRow(
        "keeping {} inside the package",
        Stage.INDUCTOR,
        "tensors in a package",
        traits=_EXPORTS,
        where=", of {graph}",
        proof="fails with only {these} inside the package; passes when the package gets {these}{alike} as an input",
        can_switch_off=False,
    ),
}


@contextmanager
def added(value: str, row: KindRow) -> Iterator[Kind]:
    """Adds a kind from outside for a while, as the last that the compiler makes."""
    kind = str.__new__(Kind, value)
    kind._name_, kind._value_ = value.upper(), value
    KINDS[kind] = row
    try:
        yield kind
    finally:
        del KINDS[kind]


def kinds_with(trait: Trait) -> tuple[Kind, ...]:
    return tuple(kind for kind in KINDS if kind.has(trait))
