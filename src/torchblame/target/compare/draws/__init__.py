"""Checks compiled code that draws its own random numbers, which no single eager run can repeat.

A graph that draws random numbers is compiled a second time to draw what eager draws, and that twin is compared. The
compiler's own draws are checked once for each graph, by making one call many times over on copies. That covers every
output and mutated input that changes from call to call, in any dtype. If none does, as in a warm-up on zeros, a later
call is taken.

These are compared with eager's:

- Mean, root mean square, smallest and largest value, share of NaN, which shows a wrong range, `randint` off by one.
- Spread and shape of the part that changes between calls, which shows uniform for normal, a wrong `p`, a wrong scale
  of noise that is small beside its state, a generator that does not advance.
- Dependence between neighbours, among all elements, and between results, which shows one mask for all rows, two draws
  that share a seed.

A *trial* is 2 to 64 calls in a row, fewer the larger the graph. Five trials on each side pick at most 8 suspects
among all the statistics. A suspect is a fault only if 24 new trials on each side confirm it by a rank-sum test, by
more than 2% of the spread (10% with 16-bit floats), and float64 runs do not explain it. So code that draws from
eager's distribution is blamed for less than 3 in a billion graphs, however many results they have. A healthy graph
costs about 13 trials, and a faulty one about 65.

Only the results are seen, and of a large one only the ends of each long dimension. A fault that moves the loss of a
large model by less than about twice its own scatter is missed.

The gradients under those draws are also checked once: a small step along them must move the outputs as they predict.
That cannot be done for a graph that communicates or takes a subclass, or where eager's own gradients miss too.
"""
