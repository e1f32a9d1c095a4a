"""Keeps an account of the job's time, from inside its process.

- The account. Each compiled call, graph, backward pass and phase of a compile is timed. On a GPU that takes a wait,
  so after the first eight only every 17th call is. A thread samples the stack 100 times a second, to see what runs
  eagerly. Time in the standard library, a data loader, a backward pass or the breaking call itself is charged to no
  break.
- Eager. From its third call, each graph also runs op by op on copies, just before the real call, for 3 to 30 calls.
  That leaves out the Python that Dynamo traced away, so a model of small ops gains more than is said, and is never
  told that compiling is no use. The job gets only its own results, and its random state is put back. That takes the
  memory of the graph's inputs and of eager's activations. It is left out if that may not fit, under a profiler, and
  while other threads run your code.
- Ratios are medians over those pairs, with the sign test's 95% interval in brackets. A gain counts if all its
  interval is above 1.1. If the interval is too wide to tell, the verdict is `inconclusive`.
- Slow kernels. Once a graph has run for 0.3 s, and 5 ms for each of its ops, the job pauses while that graph is
  compiled again and each kernel is timed beside eager's ops. For the two slowest that gain too little, up to four
  switches each are compiled and timed in turns with the graph as it was. No trial begins after two minutes of this in
  all, or 30 s with other ranks waiting. On a busy machine this uses only as many threads as there are free cores.
- A setting is tried in a second start, whose first three calls of each function are compared with eager. Steps are
  paired by number across the two starts, so a gain must be above 1.15.
"""
