"""One run of the workload that keeps an account of its time."""

import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import structs

from torchblame.debug_log import swallowing
from torchblame.driver.run.processes.launcher import Launcher
from torchblame.driver.run.processes.running import Listener
from torchblame.model.failure import Ending
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Request
from torchblame.model.speed.account import Account, Observing

_GRACE = 20.0
"""How long a job has, once its time is up, to come to a compiled call and end there."""
_LOOK_EVERY = 2.0


def observed(
    launcher: Launcher,
    request: Request,
    seconds: float,
    listener: Listener,
    so_far: Callable[[Account], None] | None = None,
) -> tuple[Account | None, Outcome]:
    """Runs it for at most about `seconds`. With `so_far` it is the first run, which makes the experiments.

    A run that is cut short, by that limit or by Ctrl-C, counts as passed, and its account says that it was ended.
    """
    folder, over = Path(tempfile.mkdtemp(prefix="account-", dir=launcher.scratch)), threading.Event()

    all_wait = threading.Event()

    def follow() -> None:
        while not over.wait(_LOOK_EVERY):
            with swallowing("telling what is known so far"):
                accounts = _accounts_in(folder)
                if accounts and all(each.was_ended for each in accounts):
                    all_wait.set()
                if so_far and (account := _chosen(accounts)):
                    so_far(account)

    (follower := threading.Thread(target=follow)).start()
    observing, is_first = Observing(str(folder), so_far is not None, time.time() + seconds), so_far is not None
    try:
        outcome = launcher.launch(
            request,
            seconds + _GRACE,
            listener=listener,
            is_over=all_wait.is_set,
            observing=observing,
            watch_footprint=is_first,
        )
        was_ended = outcome.failure is not None and outcome.failure.ending is Ending.TIMEOUT
    except KeyboardInterrupt:
        outcome, was_ended = Outcome(called_compile=True), True
    finally:
        over.set()
        follower.join()
    account = _chosen(_accounts_in(folder))
    if account and (was_ended or account.was_ended):
        account.was_ended = True
        outcome = structs.replace(outcome, failure=None, void=None)
    return account, outcome


def _accounts_in(folder: Path) -> list[Account]:
    """Leaves out processes that compile nothing, if there are others."""
    accounts = [msgspec.json.decode(path.read_bytes(), type=Account) for path in folder.glob("*.json")]
    return [each for each in accounts if each.functions] or accounts


def _chosen(accounts: list[Account]) -> Account | None:
    """Returns that of the lowest rank, or else that of the process which did most."""
    chosen = min(accounts, key=lambda each: (each.rank or 0, -sum(f.calls for f in each.functions)), default=None)
    if chosen:  # One rank that stops holds up the others.
        chosen.was_ended = any(each.was_ended for each in accounts)
    return chosen
