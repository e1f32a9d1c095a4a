"""The folders that one probe compiles into."""

from msgspec import Struct

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class Places(Struct, frozen=True):
    kernels: str
    """Stands in for Inductor's cache folder. Probes share it."""
    graphs: str
    """Holds the graph caches of this probe alone."""
    first_kernels: str
    """The kernels of the run that may read the user's cache."""
    users_cache: str
