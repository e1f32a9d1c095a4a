"""What a piece of a script can touch besides its own process, going by the names that it uses."""

HARMLESS_MODULES = frozenset(
    (
        *("__future__", "abc", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"),
        *("math", "numpy", "operator", "random", "time", "torch", "typing", "warnings"),
    )
)
REACHING_OUT = frozenset(
    (
        *("__import__", "compile_kernel", "cpp_extension", "distributed", "dump", "eval", "exec", "from_file"),
        *("fromfile", "hub", "input", "load", "load_library", "loadtxt", "memmap", "multiprocessing", "open", "os"),
        *("save", "savetxt", "savez", "subprocess", "sys", "tensorboard", "tofile"),
    )
)
"""Built-in functions, and parts of those modules, that do more than compute."""
