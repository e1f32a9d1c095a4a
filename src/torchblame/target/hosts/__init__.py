"""The target's half of each host that keeps a process for many probes.

On Linux, most probes that need a new process are forked from a parent that has imported torch and compiled a
throwaway graph on one thread. Where a GPU is visible it only imports, because CUDA does not survive a fork. If a fork
behaves differently from a fresh process, as when the script sets environment variables before importing torch, fresh
processes take over.

The start that confirms the cure is made early, and waits at its first `torch.compile` until the plan is known. That
is done only for a script that uses no GPU and left no trace. If such a run does not pass, it is made again in the
ordinary way.

The probes of a held job run in:

- The held process itself, one probe at a time: for the job's own compile and for the cure; for every probe with a
  GPU, off Linux, or with `TORCHBLAME_NO_FORK=1`.
- Forks of it, side by side: for the other probes, if the call's inputs take at most 16 MiB or you give `--jobs`. One
  that crashes is replaced. If one hangs, the rest run in place.
"""
