"""The compiler settings that are worth flipping."""

import ast
import re
from collections.abc import Hashable
from dataclasses import dataclass

from torchblame.model.decisions.decision import Decision, decision_id
from torchblame.model.decisions.kinds import Kind
from torchblame.model.errors import UsageError

NAMESPACES = {
    "inductor": "torch._inductor.config",
    "functorch": "torch._functorch.config",
    "dynamo": "torch._dynamo.config",
    "fx": "torch.fx.experimental._config",
}


@dataclass(frozen=True)
class Setting:
    """A setting, and the value to try. As a decision it is *on* while it keeps the script's own value."""

    name: str
    value: Hashable
    explains: str = ""
    """For a setting that removes a harmless difference from eager: what the difference is."""
    is_blunt: bool = False
    """Whether it gives up much of what compiling gains."""

    @property
    def namespace(self) -> str:
        return self.name.partition(".")[0]

    @property
    def entry(self) -> str:
        return self.name.partition(".")[2]

    @property
    def id(self) -> str:
        return decision_id(Kind.SETTING, self)

    @property
    def statement(self) -> str:
        return f"{NAMESPACES[self.namespace]}.{self.entry} = {self.value!r}"

    def decision(self) -> Decision:
        return Decision(Kind.SETTING, self.id, self.name, detail=self.statement)

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}"


def parse_setting(text: str) -> Setting:
    """Reads `NAMESPACE.NAME=VALUE`. A value that is no Python literal is taken as text."""
    name, equals, written = (part.strip() for part in text.partition("="))
    namespace, _, entry = name.partition(".")
    if not equals or not entry or not written or namespace not in NAMESPACES:
        raise UsageError(
            f"cannot read the setting {text!r}. Write NAMESPACE.NAME=VALUE, such as inductor.split_reductions=False, "
            f"where NAMESPACE is one of {', '.join(NAMESPACES)}."
        )
    words = {"true": True, "false": False, "none": None}
    try:
        value = words[written.lower()] if written.lower() in words else ast.literal_eval(written)
    except (ValueError, SyntaxError):
        value = written
    if not isinstance(value, (bool, int, float, str, type(None))):
        raise UsageError(f"the value in {text!r} must be True, False, None, a number or text.")
    return Setting(name, value)


def settings_in(ids: tuple[str, ...]) -> list[Setting]:
    prefix = decision_id(Kind.SETTING)
    return [parse_setting(i.removeprefix(prefix)) for i in ids if i.startswith(prefix)]


def statements(ids: tuple[str, ...]) -> str:
    """Returns the assignments that make these flips."""
    return "; ".join(setting.statement for setting in settings_in(ids))


# torch's settings carry no field that says what they do, so these go by the beginnings of the words in a name.
_NEVER = re.compile(
    r"(?i)[._]("
    r"assert|check|error|fail|limit|lint|raise|strict|suppress|valid|verif|warn"  # They decide what is a failure.
    r"|bench|cach|debug|dir|dump|file|log|path|pgo|precompile|print|profil|prog|prov|record|remote|repro|save_|test|verb"
    r"|collective|cxx|rank|subproc|thread|worker"  # These and those above reach beyond the process.
    r"|disable$|compiled_autograd|fallback_by|trace\."
    r")"
)
_ONLY_UNDONE = re.compile(
    r"[._](guard|safe|unsafe|effect|faithful|visible|keep|emulate"  # Results or their layout depend on them.
    r"|allow_meta|aot_compile|assume|automatic|autotune|dce|ddp|disable|force|fsdp|gc|lazy|passes|skip|static|trace)"
)
_WORTH_SWITCHING_ON = re.compile(r"\.(capture|specialize)_")


def may_undo(flip: Setting) -> bool:
    """Whether a change of the script's may be taken back. Not if that could merely hide the failure, or do harm."""
    is_for_checks = any(each.explains and each.name == flip.name for each in SETTINGS)
    return not is_for_checks and not _NEVER.search(flip.name) and parse_setting(str(flip)) == flip


def may_flip(flip: Setting) -> bool:
    """Whether a boolean may be changed from its default: to do without an optimization, or to trace in another way."""
    is_wanted = not flip.value or _WORTH_SWITCHING_ON.search(flip.name)
    return bool(is_wanted) and may_undo(flip) and not _ONLY_UNDONE.search(flip.name)


# The setting that switches off each graph cache. The second takes the first with it, so the first is the narrower cure.
GRAPH_CACHES = {
    "AOTAutogradCache": Setting("functorch.enable_autograd_cache", False),
    "FxGraphCache": Setting("inductor.fx_graph_cache", False),
}

# When several cure, the first is reported, so the narrow ones come before those that switch off much of a stage.
SETTINGS = (
    Setting("inductor.emulate_precision_casts", True, "fused code rounds low-precision values less often than eager"),
    Setting("inductor.fallback_random", True, "compiled code draws from another random stream than eager"),
    Setting("functorch.backward_pass_autocast", "off", "the compiled backward runs under the forward call's autocast"),
    Setting("functorch.cse", False),
    Setting("inductor.layout_optimization", False),
    Setting("inductor.comprehensive_padding", False),
    Setting("functorch.view_replay_for_aliased_outputs", False),
    Setting("functorch.donated_buffer", False),
    Setting("fx.use_duck_shape", False),
    Setting("dynamo.specialize_float", True),
    Setting("dynamo.skip_nnmodule_hook_guards", False),
    Setting("dynamo.skip_tensor_guards_with_matching_dict_tags", False),
    Setting("dynamo.skip_no_tensor_aliasing_guards_on_parameters", False),
    Setting("dynamo.skip_guards_on_constant_func_defaults", False),
    Setting("dynamo.skip_fsdp_guards", False),
    Setting("dynamo.use_recursive_dict_tags_for_guards", False),
    Setting("dynamo.use_lamba_guard_for_object_aliasing", False),
    Setting("dynamo.assume_dunder_attributes_remain_unchanged", False),
    Setting("dynamo.guard_nn_modules", True),
    Setting("inductor.split_reductions", False),
    Setting("inductor.unroll_reductions_threshold", 1),
    Setting("inductor.joint_graph_constant_folding", False),
    Setting("inductor.constant_and_index_propagation", False),
    Setting("inductor.reorder_for_locality", False),
    Setting("inductor.inplace_buffers", False),
    Setting("inductor.allow_buffer_reuse", False),
    Setting("inductor.reorder_for_peak_memory", False),
    Setting("inductor.loop_ordering_after_fusion", False),
    Setting("inductor.loop_index_inversion_in_fusion", False),
    Setting("inductor.epilogue_fusion", False),
    Setting("inductor.prologue_fusion", False),
    Setting("inductor.shape_padding", False),
    Setting("inductor.inplace_padding", False),
    Setting("inductor.online_softmax", False),
    Setting("inductor.cpp.enable_loop_tail_vec", False),
    Setting("inductor.cpp.enable_tiling_heuristics", False),
    Setting("inductor.cpp.threads", 1, is_blunt=True),
    Setting("inductor.triton.persistent_reductions", False),
    Setting("inductor.triton.cooperative_reductions", False),
    Setting("inductor.triton.multi_kernel", 0),
    Setting("inductor.triton.use_block_ptr", False),
    Setting("inductor.triton.use_tensor_descriptor", False),
    Setting("inductor.triton.max_tiles", 1),
    Setting("inductor.triton.mix_order_reduction", False),
    Setting("inductor.triton.nested_reduction", False),
    Setting("inductor.triton.coalesce_tiling_analysis", False),
    Setting("inductor.triton.autotune_pointwise", False),
    Setting("inductor.use_static_cuda_launcher", False),
    Setting("inductor.eager_numerics.division_rounding", True),
    Setting("inductor.eager_numerics.disable_ftz", True),
    Setting("inductor.use_fast_math", False),
    Setting("inductor.coordinate_descent_tuning", False),
    Setting("inductor.combo_kernels", False),
    Setting("inductor.memory_planning", False),
    Setting("inductor.triton.cudagraphs", False),
    Setting("inductor.cpp_wrapper", False),
    Setting("inductor.max_autotune_gemm", False),
    Setting("inductor.max_autotune", False),
    Setting("inductor.freezing", False),
    Setting("inductor.cpp.simdlen", 1, is_blunt=True),
    Setting("inductor.max_fusion_size", 1, is_blunt=True),
    Setting("inductor.pattern_matcher", False, is_blunt=True),
)
