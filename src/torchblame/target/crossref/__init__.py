"""Internal. Compares what fake kernels promise with what real kernels do, while the program runs.

- `OUTPUTS`, when the number or nesting of outputs differs, or one is a tensor on one side only.
- `SHAPE`, when a size differs, unless the fake says that it depends on the data.
- `DTYPE`, `DEVICE`, when they differ.
- `LAYOUT`, when strided against sparse, or the conjugate or negative bit differs.
- `STRIDES`, when a stride differs, in a dimension longer than 1 of a tensor that has elements.
- `STORAGE_OFFSET`, when it differs, in a tensor that has elements.
- `REQUIRES_GRAD`, when one kernel sets it on a new tensor and the other does not.
- `ALIASING`, when an output shares memory with an input or another output on one side only.
- `FAKE_RAISES`, when the fake kernel raises on inputs that the real one accepts.
- `VALUE`, when a custom op returns another plain number than its fake.
- `UNDECLARED_ALIAS`, when a custom op returns the memory of an input, another output or an earlier call, and its
  schema says new memory.
- `UNDECLARED_MUTATION`, when a custom op writes to an argument that its schema calls read-only, also through `.data`
  or NumPy; or a Triton kernel writes to one that torch's analysis calls so.
- `MISSING_FAKE`, when a custom op still has no fake kernel when the block ends.

Results of built-in ops that nothing reads are left out: masked gradients, empty placeholders, and the random state of
attention kernels.

The fake kernel runs once for each op and set of input metadata. Scalars and storage offsets can change at every step,
so after 32 different sets of them for the same tensor metadata, new ones are sampled at doubling intervals. The
record of checked calls is capped at 16,384 entries.

What a custom op does can depend on the data, so each of its calls is compared with the remembered promise and with
its inputs' version counters. A write that bumps no counter needs a checksum of the inputs, which is taken on the
first four calls with the same metadata and then at doubling intervals.
"""

from torchblame.target.crossref.backend import CheckingBackend
from torchblame.target.crossref.eager import collecting, watching

__all__ = ["CheckingBackend", "collecting", "watching"]
