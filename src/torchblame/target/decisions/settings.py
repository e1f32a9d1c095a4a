"""One setting. Off: it is forced to the value to try, whatever the script says."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torchblame.model.decisions.kinds import Kind
from torchblame.model.decisions.settings import NAMESPACES, SETTINGS, Setting, parse_setting, settings_in
from torchblame.model.protocol.events import Unavailable, Void
from torchblame.target.decisions.discovery import undoing
from torchblame.target.decisions.switchboard import Switchboard
from torchblame.target.patching import UnavailableError, resolve


@contextmanager
def hook(board: Switchboard) -> Iterator[None]:
    with ExitStack() as stack:
        for setting in settings_in(board.plan.off):
            try:
                stack.enter_context(forced(setting))
            except UnavailableError as error:
                board.emit(Void(str(error)))
        yield


@contextmanager
def forced(setting: Setting) -> Iterator[None]:
    """Forces a setting's value. A plain assignment would lose to `options=`, and other threads would not see it."""
    entry = _entry(setting)
    before, own = entry.env_value_force, current(setting)
    entry.env_value_force = setting.value
    try:
        yield
    finally:
        entry.env_value_force = before
        # A patch that ended meanwhile has put back the forced value, taking it for the script's own.
        if current(setting) != own:
            setattr(_module(setting), setting.entry, own)


def offer(board: Switchboard, options: Mapping[str, Any], devices: tuple[str, ...]) -> None:
    """Reports the settings that flipping would change for the graph at hand, and that the flips have held."""
    for setting in settings_in(board.plan.off):
        if _exists(setting) and current(setting) == setting.value:
            board.allows(Kind.SETTING, [setting.id])
    changed = {} if board.plan.is_undisturbed else undoing(options)
    for decision in changed.values():
        if decision.id not in board.plan.off:
            board.meet(decision)
    unused = _unused_back_ends(options, devices)
    for setting in SETTINGS:
        if not _exists(setting):
            board.emit(Unavailable(f"the setting {setting.name}", is_setting=True))
            continue
        own = options.get(setting.entry, current(setting)) if setting.namespace == "inductor" else current(setting)
        # A script that sets what its back end ignores shows that it cares.
        idle = setting.entry.startswith(unused) and setting.entry not in options
        if own != setting.value and not idle and setting.id not in (*board.plan.off, *changed):
            board.meet(setting.decision())


def _unused_back_ends(options: Mapping[str, Any], devices: tuple[str, ...]) -> tuple[str, ...]:
    """Returns how the settings of each back end begin that cannot get a kernel of this graph."""

    def back_end(device: str) -> object:
        name = f"{device}_backend"
        return options.get(name, getattr(resolve(NAMESPACES["inductor"]), name, "triton"))

    # A graph with no tensor among its inputs may make them on any device, and any graph may have scalars on the CPU.
    has_triton = not devices or "triton" in map(back_end, {"cpu", *devices})
    return (*(() if has_triton else ("triton.",)), *(() if back_end("cpu") == "cpp" else ("cpp.",)))


def main(answer: str, *written: str) -> None:
    """Writes to the file `answer` why torch would refuse these settings. The driver, which has no torch, runs this."""
    objections = (objection(parse_setting(text)) for text in written)
    Path(answer).write_text(next(filter(None, objections), ""), encoding="utf-8")


def objection(setting: Setting) -> str | None:
    """Returns why this torch would not take the setting, or None if it would."""
    if not _exists(setting):
        close = difflib.get_close_matches(setting.entry, _module(setting)._config, n=1)
        hint = f" Did you mean {setting.namespace}.{close[0]}?" if close else ""
        return f"this torch has no setting {setting.name}.{hint}"
    wanted = _entry(setting).value_type
    accepted = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}.get(wanted)
    if accepted and type(setting.value) not in accepted:
        return f"the setting {setting.name} takes a value of type {wanted.__name__}, not {setting.value!r}."
    return None


def _module(setting: Setting) -> Any:
    return resolve(NAMESPACES[setting.namespace])


def _exists(setting: Setting) -> bool:
    return setting.entry in _module(setting)._config


def current(setting: Setting) -> object:
    return getattr(_module(setting), setting.entry, None)


def _entry(setting: Setting) -> Any:
    if not _exists(setting):
        raise UnavailableError(f"this torch has no setting {setting.name}")
    entry = _module(setting)._config[setting.entry]
    while entry.alias:
        module, _, name = entry.alias.partition("config.")
        entry = resolve(f"{module}config")._config[name]
    return entry
