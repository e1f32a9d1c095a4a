"""The target's half of each host that keeps a process for many probes."""
