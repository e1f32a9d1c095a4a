"""Questions that go on from a whole call to what is inside it: a body, a region or a hook."""
