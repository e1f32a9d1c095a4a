"""Internal. What `torchblame.diagnose` and `torchblame.bisect` are made of."""
