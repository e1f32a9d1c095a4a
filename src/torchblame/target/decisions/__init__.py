"""The hooks that report each decision, and switch it off. `hooks` lists them."""
