"""The decisions that shape a Triton kernel and its launch.

A kernel answers to the id of every op in it, so a switch holds however other switches regroup the ops.

- persistent reduction is tried as a loop. That is not offered for a sort, which has no looped form.
- looped reduction is tried as persistent. That is not offered for over 16,384 elements, or a size with no known
  bound.
- split or cooperative reduction is tried as one program for each row.
- tiling in several dimensions is tried as one flat dimension. That is not offered for foreach kernels, native matmuls
  and mix-order reductions.
- 32-bit indexing is tried as 64-bit. That is not offered for templates.
- block pointers is tried as plain pointers and masks. That is not offered for templates; tensor descriptors are left
  to their setting.
- launch configuration is tried as each of the others that autotuning had. That is not offered for a kernel that has
  only one.
- template is tried as ATen, and each other template and block size. That is not offered for an op that has only one.

No form is safer than the others, so the search does not switch a whole kind off. It first narrows the failure to a
lowering or a fusion, and then tries that kernel in its other forms. A form that cures it, while that lowering or
fusion is still made, is the culprit. An op that is wrong in every form stays a `lowering`, and a template that is
right without its epilogue stays a `fusion`. A kernel that writes in place stays an `inplace`, with the form as what
it needs.

If a form and a launch configuration both cure it, the configuration comes first only if at least half of the others
are right. After three other configurations that are wrong too, no more are tried.

Timing is chance, so a probe times nothing that the first run has timed.

- A kernel's launch configuration. The first run takes the `.best_config` in your cache, or tunes. Each configuration
  is noted before it runs. A probe launches that winner, or the one that was running when the process died. A kernel
  that the first run did not have takes the winner for the same op and sizes, or else its first configuration.
- A template, and whether to fuse its epilogue. The first run takes the timings in your cache, or measures. A probe
  takes the first run's timings.
"""
