"""torch.export and AOTInductor. The reference is the original module, and what export assumed of it are decisions."""
