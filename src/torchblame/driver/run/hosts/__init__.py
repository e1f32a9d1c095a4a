"""The places where a probe can run. `Host` is what the pool asks of each."""
