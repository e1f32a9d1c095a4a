"""Acts when a module has been imported, without importing it any sooner than the script would."""

import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

_frozen = False


def when_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


@contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the garbage collector, which takes a fifth of the time of importing torch and finds nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on and not _frozen and not gc.get_freeze_count():  # Counting takes a tenth of a probe's time.
            gc.freeze()  # This moves them straight to the oldest generation.
            gc.unfreeze()
        if was_on:
            gc.enable()


def freeze() -> None:
    """Puts every object out of the collector's reach for good, here and in each fork."""
    global _frozen
    gc.freeze()
    _frozen = True


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self.searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            with uncollected():
                execute(module)
            if module.__name__ == self.name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
