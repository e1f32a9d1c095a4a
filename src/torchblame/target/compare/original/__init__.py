"""Checks Dynamo's own work, by running the original Python on copies of what it can reach, behind a fence.

What is compared:

- Results, and tensors that are written to or stored: as a graph's, but a relative difference up to 1e-3 is allowed: a
  graph may do in float32 what Python does in double.
- Lists, dicts, sets, attributes, globals, cells and `random.Random` objects that the original changes: exactly, with
  their order; floats to 1e-6. A change that only compiled code makes is not seen.
- Gradients: unless the call is large, runs under autocast, or writes what requires grad into one of your tensors.
- Results that depend on the compiler's random numbers: dynamo's graph, run eagerly, stands in for the call. That
  takes a call that is one graph.

A call is rehearsed if:

- Its number is 1 to 4, 8, 16, 32 and so on; or for a large call 1, 2, 16, 256 and so on.
- Something that it reads has changed for the first time: a global, attribute, cell, hook, method, argument or shape.
  That holds for 16 such calls, and one more in every 64.
- It has changed for the 2nd, 4th, 8th, … time. That holds for 8 such calls, and one more in every 64, unless the call
  is large.

A call is large if its tensors take more than 8 MiB, or its ops compute more than 256 MiB. Functions of one name, such
as the layers of a model, are counted together. `--check-first` and `--check-every` thin these calls further. A graph
that is stale only between two rehearsed calls is missed.

What keeps it harmless:

- Arguments, `self` and all that they hold are copied. Globals, cells, defaults and class attributes point to copies
  during the rehearsal, and are then put back. Signal handlers and garbage collection wait meanwhile.
- Large tensors are read where they lie. An op that would write to one is stopped, and the rehearsal starts again with
  up to 256 MiB of copies.
- `print`, `warnings.warn` and loggers say nothing. Random generators are copies, or are put back.
- A library's `lru_cache` is read, and gains no entry. What a `ContextVar` holds is copied.
- Every native call is seen before it is made, and only those on a list of harmless ones go ahead. The rehearsal's
  backward pass, with its hooks, is fenced in the same way. Dynamo is never entered, so its caches and limits are as
  they were.

The fence is against accidents. It does not see a plain assignment to an attribute of one of torch's own modules or
classes, and it trusts torch's own Python. A warning that torch's C++ gives only once may be spent on a rehearsal.

The first line of a `healthy` answer names the function and the reason, such as `Dynamo's tracing of step was never
checked (it calls time.time)`. `--whole-callable` checks the results of these too, by really calling the original.

The original is not checked if it:

- does something that cannot be undone, such as files, the clock, collectives, custom ops, Triton kernels.
- uses what cannot be copied, such as an iterator, a lock, a NumPy array, a tensor subclass, an `lru_cache` of yours,
  a tensor in a library's, `parametrize.cached()`, a nested tensor, an enum that holds a list, a list of over 20,000
  items.
- cannot be stopped or repeated, such as a bare `except:`, an unseeded `random.Random()`.
- needs Dynamo even in eager, such as `cond`, `scan`, `while_loop`, `flex_attention`.
- runs beside another thread in your code, a profiler, a debugger, a mode, or hooks on all modules.
- differs, but may do so rightly, such as your code asks `is_compiling()`; a library asks it, and only Python state
  differs; Python state differs after a tensor's value was read; `id` or `hash` was called; strings differ in code
  that makes a set.

Two differences count as faults although the program may not mind them: numbers or tensors that come in the order of a
set, which Dynamo need not keep, and side effects of a function marked `allow_in_graph` or `assume_constant_result`.
"""
