"""What to change, for each way in which a fake kernel can differ from the real one."""

from collections.abc import Iterable

from torchblame.model.checks.mismatch import Aspect, Lie

_FOR_CUSTOM_OPS = {
    Aspect.OUTPUTS: "Make the fake kernel return as many outputs as the real one, with None in the same places.",
    Aspect.SHAPE: (
        "Make the fake kernel return the real shape. For a size that depends on the data, "
        "use torch.library.get_ctx().new_dynamic_size()."
    ),
    Aspect.DTYPE: "Make the fake kernel return the real dtype.",
    Aspect.DEVICE: "Make the fake kernel allocate on the real output's device.",
    Aspect.LAYOUT: (
        "Make both kernels return the same layout; .resolve_conj() and .resolve_neg() remove a lazy bit from the "
        "real output."
    ),
    Aspect.STRIDES: (
        "Make the fake kernel return the real strides (torch.empty_strided), "
        "or make both kernels return contiguous tensors."
    ),
    Aspect.STORAGE_OFFSET: "Return a .clone() of the slice from the real kernel, or take the same slice in the fake.",
    Aspect.REQUIRES_GRAD: "Do not set requires_grad in either kernel; give the op a gradient with register_autograd.",
    Aspect.VALUE: (
        "Make the fake kernel return the real number. For one that depends on the data, "
        "use torch.library.get_ctx().new_dynamic_size()."
    ),
    Aspect.ALIASING: "Make the fake kernel return a view where the real one does, and a new tensor where it does not.",
    Aspect.UNDECLARED_ALIAS: "Return a .clone(): the compiler takes the output for new memory and may overwrite it.",
    Aspect.UNDECLARED_MUTATION: (
        "Name {subject} in mutates_args (in a schema, mark it Tensor(a!)), or write to a copy. "
        "The compiler may drop or reorder an op that declares no write."
    ),
    Aspect.MISSING_FAKE: "Give the op a fake kernel with torch.library.register_fake.",
    Aspect.FAKE_RAISES: (
        "Make the fake kernel accept these inputs and return what the schema says, without reading tensor data."
    ),
}
_UNDER_AUTOCAST = (
    "Autocast was on, and reaches the ops inside the real kernel but not those in the fake: "
    "fix the op's precision with torch.library.register_autocast."
)
_FOR_BUILT_IN_OPS = (
    "This is torch's own fake kernel. If the compiled program misbehaves, {cure}, and report it to PyTorch."
)
FOR_TRITON_KERNELS = (
    "torch finds what a Triton kernel writes by reading its code, and has missed this. Launch the kernel inside a "
    "torch.library.custom_op that names the argument in mutates_args, and report it to PyTorch."
)
_KEEP_OUT = "keep this call out of the graph with torch.compiler.disable"


def advice_for(lies: Iterable[Lie], *, custom: bool, autocast: bool) -> str:
    if not custom:
        only_strides = all(lie.aspect is Aspect.STRIDES for lie in lies)
        cure = f"make the op's inputs contiguous or {_KEEP_OUT}" if only_strides else _KEEP_OUT
        return _FOR_BUILT_IN_OPS.format(cure=cure)
    sentences = []
    for lie in lies:
        sentences.append(_FOR_CUSTOM_OPS[lie.aspect].format(subject=lie.subject.partition("[")[0]))
        if autocast and lie.aspect is Aspect.DTYPE:
            sentences.append(_UNDER_AUTOCAST)
    return " ".join(dict.fromkeys(sentences))
