"""The questions that lead from a failing run to its rival causes, from the most specific to the bluntest."""

from torchblame.driver.investigate import upstream
from torchblame.driver.investigate.causes import (
    autograd,
    caches,
    dynamo,
    exports,
    fakes,
    forms,
    graphs,
    ladder,
    layers,
    locate,
    settings,
    user_kernels,
)
from torchblame.driver.investigate.causes.errors import limits, lowerings
from torchblame.driver.investigate.causes.inside import bodies
from torchblame.driver.investigate.explanation import Cause
from torchblame.driver.investigate.loop import Question
from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.plan import Rung

IN_EXPORT: tuple[Question[Cause], ...] = (
    Question(exports.kept_assertion, Kind.ASSERTION),
    Question(exports.guilty_decomposition, Kind.DECOMPOSITION),
    Question(exports.guilty_step),
)

IN_DYNAMO: tuple[Question[Cause], ...] = (
    Question(limits.named_by_the_error, Kind.LIMIT),
    Question(dynamo.guilty_shape),
    Question(dynamo.guilty_setting, Kind.SETTING),
    Question(dynamo.stale_graph, Kind.GUARDS),
    Question(bodies.guilty_higher_order_op, Kind.HIGHER_ORDER_OP),
    Question(dynamo.statement_in_held_frame, Kind.STATEMENT),
    Question(dynamo.statement_in_guilty_functions, Kind.STATEMENT),
    Question(dynamo.guilty_functions, Kind.FUNCTION),
)

IN_BACKEND: tuple[Question[Cause], ...] = (
    Question(limits.met_in_silence, Kind.LIMIT),
    Question(limits.named_by_the_error, Kind.LIMIT),
    Question(
        graphs.with_guilty_graphs_alone,
        then=(
            Question(lowerings.raising_lowering, Kind.LOWERING),
            Question(user_kernels.guilty_kernel, Kind.TRITON_KERNEL),
            Question(bodies.looking_inside(layers.guilty_decisions)),  # Every kind that has a layer in the table.
            Question(forms.guilty_form),
            Question(graphs.guilty_backend, Kind.BACKEND),
            Question(
                graphs.naming_no_graph,
                then=(Question(settings.guilty_settings, Kind.SETTING), Question(graphs.guilty_shape)),
            ),
            Question(upstream.guilty_fallback, Kind.FALLBACK),
            Question(bodies.looking_inside(locate.guilty_ops), Kind.OP),
        ),
    ),
    Question(graphs.guilty_direction, Kind.DIRECTION),
    Question(graphs.guilty_graph, Kind.GRAPH),
)

BY_STAGE: tuple[Question[Cause], ...] = (
    Question(ladder.failing_at(Rung.DYNAMO), then=(*IN_EXPORT, *IN_DYNAMO)),
    Question(ladder.failing_at(Rung.AOT_AUTOGRAD), then=IN_BACKEND),
    Question(ladder.failing_at(Rung.DECOMPOSITION), then=IN_BACKEND),
    Question(ladder.failing_at(Rung.FULL), then=IN_BACKEND),
)

CAUSES: tuple[Question[Cause], ...] = (
    Question(caches.needing_caches, then=(Question(caches.guilty_cache, Kind.CACHE),), settles=True),
    Question(exports.refused_export, Kind.EXPORT),
    Question(exports.broken_assumption),
    Question(fakes.lying_fake),
    Question(
        autograd.needing_compiled_autograd,
        Kind.COMPILED_AUTOGRAD,
        then=(Question(autograd.guilty_capture, settles=True), *BY_STAGE, Question(autograd.guilty_compiling)),
        settles=True,
    ),
    *BY_STAGE,
)
