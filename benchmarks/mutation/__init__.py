"""A mutation benchmark: how many faults, injected into the compiler at random, does torchblame catch and name?

    python -m benchmarks.mutation --seed 0 --jobs 2      # from the repository's root

1. Each program of `programs.py` is compiled in float32 and in bfloat16, to list the calls that its lowerings,
   decompositions and passes handle, and each way in which one could be made wrong (`changes.py`, `faults.py`).
2. Faults are drawn from that list by the seed (`drawing.py`). A mutant is one program in one dtype with one fault, and
   its id is such as `mlp-bfloat16-3`. Number 0 is the unmodified program.
3. The oracle (`oracle.py`) runs each mutant without torchblame. It counts if it changes an output, a gradient or an
   input by over ten times eager's own error. Those that crash, or change less, are counted apart.
4. torchblame diagnoses those that count, and the unmodified programs. A mutant is *caught* if the verdict is `fault`,
   and has the *right culprit first* if the first culprit has the kind and name of the decision that was made wrong.

It exits with 1 unless at least 300 faults were injected into 20 programs, 99% of those that count are caught, 95% of
them have the right culprit first, and no unmodified program is called a fault.

A diagnosis is `Investigator(confirm=False).bisect` of a function that calls the compiled program and its backward, and
asserts nothing. That is the comparison and the search of `torchblame run --culprit-only --no-confirm`, in forks of a
warm process. `--detect-only` makes the comparison alone, and keeps each mutant's compiled graphs for the next time.

The oracle compiles with `fallback_random`, since it must draw what eager draws. So no fault is put into the compiler's
own random numbers. Kernels are C++, on one thread.

Results are appended to a file in `--out`, and what is already there is not run again: give `--fresh` after a change to
torchblame. The oracle's findings and built kernels are kept there too, for as long as they are valid.
"""
