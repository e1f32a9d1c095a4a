"""Which decision does a failing run need? Start at `questions`.

A lowering, a loop or a reused buffer may only be where a fault shows. So it is first run on copies of what the
graph's fallbacks return. If it is then right, the culprit is that `fallback`.

From the second culprit on, the search looks for one switch that cures the whole run. They may share:

- a pattern, a pass, CSE, the partitioner, a decomposition or a higher-order op. It is the one cause if the culprits
  are still made with it off; or they are lowerings of nodes that it made, and fail alike.
- an op, where the culprits are loops of one kind. It is the one cause if leaving that op to ATen cures them all. The
  answer is the first loop, with the others like it.
- a setting. It is the one cause if the culprits are still made with it flipped.

The earlier culprits are then listed under "shows in". If nothing is found, all are reported. They are called separate
only if they differ in kind or in how they fail; two in Dynamo must differ in how they fail. A shared cause is not
found while an unrelated fault keeps the same run failing.

A traceback, the last decision before a crash, the first kernel that is wrong on right inputs, and a pass of your own
only order the probes.

The lowerings of a wrong kernel are tried first, alone: scalar, and then vectorized. In a graph of 40 ops or more, the
search runs on a *window*: a call that compiles only the steps around the hint, and runs the others eagerly. What it
finds counts only if the whole call fails with nothing but that on among its kind, and passes with it and its like
off. Otherwise the search starts again on the whole call.

`buffer_reuse` and `fallback` only add a copy to the Python code that launches the kernels. The kernels and the plan
of memory stay as they were, so a cure is evidence about that memory.

- A buffer is overwritten while a view or a saved tensor still refers to it. That is blamed on `buffer_reuse`, since
  the new buffer gets a copy, and the old values survive.
- A kernel reads memory that it never wrote, or writes out of bounds. That is blamed on the kernel's own decision,
  since nothing else refers to a dead buffer, so the kernel gets the same memory with the same contents.
- A kernel overwrites an input that it has yet to read. That is blamed on `inplace`, since it does the same to a copy.
- An eager kernel returns a tensor with no storage, or one that is negated lazily. That is blamed on `fallback`, since
  the same readers are right on a copy.

`allow_buffer_reuse = False` alone may not cure a `buffer_reuse`, since a kernel can still take the buffer in place.
The workaround sets `inplace_buffers = False` too.

Neither kind is offered with `cpp_wrapper`. The pools of `memory_planning`, the buffers of symmetric memory, and a
buffer that is held only by a raw pointer are left to the settings. The result of a collective, or of an op that
declares a view or a mutation, is never copied.

Two more groups of settings are tried once a culprit is proven. One that cures is shown as what the culprit *needs*.

- What the script changed: by assignment, a patch, `mode=`, `options=` or an environment variable. They are flipped to
  torch's default, always. If none cures, the probes number 1, and up to 2 more if a graph is held and the setting is
  Dynamo's.
- The booleans that the failing compile read. They are flipped to off, or on for `capture_*` and `specialize_*`, if
  the culprit is only an op, a statement, a function or a graph. If none cures, the probes number 2.

If a group breaks the run in another way, it is tried once more for each stage. Neither group has a setting whose name
speaks of checks, errors, limits, caches, files, logs or other processes, or that stops compiling. `may_undo` and
`may_flip`, beside the table, hold those rules.
"""
