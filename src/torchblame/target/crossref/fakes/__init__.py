"""Internal. Sees each op as it runs, and asks its fake kernel what it would have promised the compiler."""
