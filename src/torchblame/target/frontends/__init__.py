"""The ways into the compiler."""
