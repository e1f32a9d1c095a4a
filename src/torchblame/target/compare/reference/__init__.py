"""What it takes to run a compiled call again: on copies, eagerly, or in float64, unseen by the program.

The comparison never communicates. The functional collectives of your own call are recorded, forward and backward. The
eager and float64 runs get the recorded result, moved by as much as their input differs from the recorded input. So
each rank is judged alone, and a fault shows on the rank that has it.

- Eager needs a collective that the compiled call did not make, or one that is not functional: the call is not
  compared.
- The graph has a point-to-point op or symmetric memory in it, or a custom op in a job of several ranks: the call is
  not compared.
- The compiled call made collectives that eager does not, or two cannot be told apart by their inputs: a difference is
  undecided.
- A DTensor's gradient arrives with other placements than the DTensor has: those gradients are not compared.

Graphs with `cond`, `scan`, `while_loop`, `map`, `flex_attention`, a `nested_compile_region`, checkpointing or an
`autograd.Function` are compared and captured like any others. The eager reference runs a loop or a branch as plain
Python around its body, so float64 and the other checks see every op in it. A `while_loop` that added noise keeps from
converging is given up after four times eager's iterations and 100 more. `associative_scan` has the same handling, but
only its reference has been run, since its compiled form needs a GPU. So does the backward of `flex_attention`, which
has not been run.
"""
