"""Copies of a call's inputs that keep their layout and sharing, in little memory.

A wrapper subclass, such as a DTensor, a jagged tensor or a quantized weight, is copied and compared through the
tensors that its `__tensor_flatten__` names, so it need support no op beyond those in the graph. A DTensor is compared
by its local shard, and a sparse tensor by its dense values. If compiled code and eager wrap a result differently, say
with other placements, a difference between them is undecided.

If a call's inputs take more than 8 MiB, only the small ones and those that the graph may write to are copied. That
includes all that it passes to a custom op, a Triton kernel or an `autograd.Function`. The rest are read where they
lie, and converted to float64 one op at a time. Of a view, only the stretch of memory that it covers is copied.

A checksum guards what is not copied. Compiled code that writes there is a fault, but after a graph's first compared
call the old values are lost, so that call is not captured. If your program changes or frees an input before the
backward pass, those gradients are not compared, and that input is copied from then on.
"""
