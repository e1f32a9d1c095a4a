"""What torch.compile cannot do by design, in words for the user."""

from msgspec import Struct

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.source import Source


class Limit(Struct, frozen=True, omit_defaults=True):
    name: str
    why: str
    advice: tuple[str, ...]
    setting: str = ""
    """A setting that lifts it, as `--try` takes it."""
    is_whole: bool = False
    """Whether it holds for any part of the graph or function, so that no split gets round it."""

    def decision(self, *id: object, ops: tuple[str, ...], source: tuple[Source, ...], graph: str | None) -> Decision:
        return Decision(
            Kind.LIMIT, decision_id(Kind.LIMIT, *id), self.name, ops, source, graph, detail=self.why, advice=self.advice
        )


_ONE_NODE = "A compiled graph is one node to autograd"
_LEAVE_OUT = "Leave this function uncompiled where it is used in that way, as with torch.compiler.disable."

INNER_OUTPUT = Limit(
    "gradient of an intermediate output (autograd.grad, retain_grad or a hook)",
    f"{_ONE_NODE}, so no gradient flows from one of its outputs to another that it was computed from.",
    ("Call torch._dynamo.graph_break() right after the line that makes this tensor, or compile the two parts apart.",),
)
BACKWARD_TWICE = Limit(
    "second backward through one compiled graph",
    f"{_ONE_NODE}, so a backward from one of its outputs frees what the other outputs need too.",
    ("Add up the losses and call backward once, or compile the independent parts apart.",),
)
DOUBLE_BACKWARD = Limit(
    "double backward through a compiled graph (create_graph=True)",
    "AOTAutograd compiles the backward ahead of time, and what it compiles cannot be differentiated again.",
    ("Take the inner gradient with torch.func.grad inside the compiled function.", _LEAVE_OUT),
    is_whole=True,
)
DONATED_BUFFERS = Limit(
    "retain_graph or create_graph with donated buffers",
    "The backward was compiled to write over its saved tensors, so it cannot keep them for another pass.",
    ("Set torch._functorch.config.donated_buffer = False before compiling. A double backward still cannot be taken.",),
    setting="functorch.donated_buffer=False",
    is_whole=True,
)
FORWARD_AD = Limit(
    "forward-mode AD through a compiled graph (dual tensors)",
    "A compiled graph has no forward derivative, so it raises or drops the tangents of its inputs.",
    ("Call torch.func.jvp inside the compiled function.", _LEAVE_OUT),
    is_whole=True,
)
TRANSFORMED_BACKWARD = Limit(
    "compiled backward under vmap or another torch.func transform",
    "The backward was compiled ahead of time for plain tensors, and cannot be batched or differentiated.",
    ("Move the transform, such as torch.func.jacrev, inside the compiled function.", _LEAVE_OUT),
    is_whole=True,
)
DETERMINISM_CHANGED = Limit(
    "deterministic algorithms switched on between forward and backward",
    "The backward is traced with the forward, under the mode that was in force then.",
    ("Call torch.use_deterministic_algorithms(True) before the forward call.",),
    is_whole=True,
)
GUESSED_GRADIENT = Limit(
    "gradient of another tensor subclass than its output (tangent)",
    "The backward is traced before any gradient exists, on the guess that each is of its output's type.",
    ("Detach the outputs that get no gradient, or give the subclass __coerce_same_metadata_as_tangent__.",),
)
MUTATED_ALIASES = Limit(
    "mutation of aliased inputs",
    "To write to inputs that share memory, AOTAutograd must rebuild them as plain views of one base, and here cannot.",
    ("Pass the base tensor and take the views inside, clone one of the inputs, or write outside the compiled code.",),
)
REFUSED_MUTATION = Limit(
    "mutation that AOTAutograd cannot functionalize",
    "AOTAutograd turns each write into a copy, and refuses this kind of write.",
    ("Use the out-of-place op, or make the change outside the compiled code.",),
)
MUTATED_OUTPUT_VIEW = Limit(
    "in-place change to a view that a compiled graph returned",
    f"{_ONE_NODE}, and autograd forbids writing to a view that was made inside such a node.",
    ("Clone the output before changing it, or use the out-of-place op.",),
)
OVERWRITTEN_OUTPUT = Limit(
    "output of a CUDA graph used after the next call",
    "A CUDA graph writes its outputs to the same memory at each call.",
    ("Clone the output outside the compiled code before the next call.",),
    setting="inductor.triton.cudagraphs=False",
)
UNTRACEABLE = Limit(
    "graph break under fullgraph=True",
    "Dynamo cannot trace this code.",
    ("Move this code out of the compiled function, or drop fullgraph=True so that it runs eagerly.",),
)
UNTRACEABLE_BODY = Limit(
    "graph break inside a higher-order op",
    "Dynamo cannot trace this code.",
    ("Move this code out of the function that is passed to the op, which must be traced whole.",),
)
BRANCH_ON_SIZE = Limit(
    "data-dependent branch under fullgraph=True",
    "Python needs the value of a size or a number that is read from a tensor, and that is unknown while tracing.",
    (
        "State what always holds with torch._check, or choose with torch.cond or torch.where.",
        "Or drop fullgraph=True, so that the branch runs eagerly.",
    ),
)
RECOMPILE_LIMIT = Limit(
    "recompile limit",
    "Dynamo has compiled this function as often as it may, and is not allowed to run it eagerly.",
    ("Pass what changes as a tensor or mark it dynamic, or raise torch._dynamo.config.recompile_limit.",),
    setting="dynamo.recompile_limit=256",
    is_whole=True,
)
