"""The decisions that shape a Triton kernel and its launch."""
