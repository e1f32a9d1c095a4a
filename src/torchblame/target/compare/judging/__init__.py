"""Tells a wrong result from rounding and from chance.

There is no fixed tolerance. A difference is rounding only if some eager run shows that rounding can move *those
elements* that far. So a small update to a large state is checked to its last digits, and so is a small column beside
a large one.

- In float64. That shows eager's own error. Compiled code may differ by 4 times that.
- Nudged, up to 12 times: each op's result is moved by a last digit of its own dtype, and further for a long sum or an
  approximated function. That shows how other correct kernels would differ. Compiled code may differ by 3 times that.
- In float64, with close calls in comparisons, rounding, `argmax` and `topk` falling the other way. That shows what a
  flip changes. Compiled code may differ by 1.25 times that, and only where it changed something.

Those factors bound the root mean square. One element may have moved little by luck, so it is allowed 24 times its own
movement (8 times if the graph has a narrow dtype), or 12 to 16 times what is typical of both its row and its column,
but never more than 4 times the largest movement. An integer is allowed twice its own movement, and an index that some
run changed may have any value. Where one flip brings about another, as in quantised layers, a run excuses as many
other elements as it moved. If the whole is within its bound and only single elements are left, three more runs move
every inexact value as far as it may go.

Exact values get no excuse: inputs, constants, integers, and what an op only moves or picks. Of equal exact values,
`argmax`, `argmin`, `max`, `min` and a stable sort must choose the first, as torch documents. For all but the sort,
that holds too for means of whole numbers, and for whole numbers that are scaled or shifted alike. `topk`, an unstable
sort and max pooling may choose any.

A difference that no run explains is a fault. Its message gives compiled code's and eager's errors against float64.
These are relative to the tensor's own scale: the larger of root mean square over root mean square, and peak
over peak. For integers they are the share that differs. If they look small, the message also names the worst element.

The difference is undecided instead, and a script that passes is `inconclusive`, if:

- eager changes from run to run, is far from float64 as compiled code is, or has NaN there in some runs;
- nudged runs explain an error of over 10%, although nothing jumps and eager's is 10,000 times smaller;
- there is no float64 reference, and the difference is under 10 times what the nudged runs allow, or could be a few
  flipped close calls. That is so for code that reads the bits of a float, and when no reference fits into memory.

If float64 runs out of memory, a graph with a narrower dtype gets a reference in float32, provided that this differs
from eager in each value under suspicion. The message then has no errors against float64. Failing that, a graph on an
accelerator runs in float64 on the CPU, as long as the host keeps 1 GiB free. Neither is tried for tensor subclasses.

Once a value's difference has been judged rounding, later calls are judged only if theirs is 2.5 times as large, or if
5 times as many elements, and more than 8, have lost half of their own digits. So a few small elements that go wrong
only in a later call can be missed beside much larger ones that round.

When the script's own check fails, every difference is judged, however usual. The verdict is `expected_difference`
only if every call was compared, none is a fault or undecided, and either precision casts, eager's random stream or a
backward outside autocast make the check pass, or eager results with noise of the same size fail it too. With
`--no-compare`, or in a search by hand, such a setting is enough, and a note says that it may be masking a fault.
An error from inside a compiled graph counts as a check only if it is the script's own `assert`.
"""
