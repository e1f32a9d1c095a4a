"""Records the collectives of the program's calls, and answers those of our own runs without any other rank.

Ranks differ in what they compile and compare, so a collective of ours would never find its partners. The kernels here
sit just above the backends, where eager code, the inside of a DTensor and generated code all pass.
"""

import functools
import re
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchblame.target.compare.reference.exchanges import Exchange, Matching, fold
from torchblame.target.patching import assigned

_FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_SIMULATED = re.compile(
    r"(all_reduce|all_gather_into_tensor|reduce_scatter_tensor|all_to_all_single|broadcast|shard_dim_alltoall)"
    r"(_coalesced)?(_|_out)?"
)
_WAITS = ("wait_tensor", "wait_tensors")
_LOCAL = (*_WAITS, "_wrap_tensor_autograd", "mesh_get_process_group", "check_for_nan")
_KEY = torch._C.DispatchKey.BackendSelect
_LOG = "torchblame.collectives"


class CommunicationError(RuntimeError):
    """A run of ours could not go on without other ranks."""


def can_be_simulated(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return op.namespace in (*_FUNCTIONAL, "c10d_functional") and (name in _LOCAL or bool(_SIMULATED.fullmatch(name)))


def has_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class CollectiveLog:
    """The collectives of one call of the program, forward and backward."""

    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.under = _thread.simulation
        """The simulation that the call itself runs under, as a probe's does. Its answers are then what is recorded."""
        self._in_flight: list[tuple[Exchange, Any]] = []
        _logs.add(self)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records what this thread communicates."""
        with assigned(_thread, log=self), _kernels.installed():
            yield

    @contextmanager
    def recording_in(self, nodes: Iterable[Any]) -> Iterator[None]:
        """Records what these autograd nodes communicate, on whichever thread they run."""
        notes = [node.metadata for node in nodes]
        del nodes  # They hold whoever holds this context.
        for note in notes:
            note[_LOG] = (*note.get(_LOG, ()), self)
        try:
            with _kernels.installed():
                yield
        finally:
            for note in notes:
                note[_LOG] = tuple(log for log in note[_LOG] if log is not self)

    def wait(self) -> None:
        """Completes the record of collectives that the call has left in flight."""
        for _, result in list(self._in_flight):
            torch.ops._c10d_functional.wait_tensor(result)
            self.note_arrival(result)

    def note_start(self, exchange: Exchange, result: Any) -> None:
        self.exchanges.append(exchange)
        self._in_flight.append((exchange, result.detach()))

    def note_arrival(self, tensor: Any) -> None:
        """Records the results of all collectives in flight to this tensor's storage, since torch waits by storage."""
        for exchange, result in self._in_flight:
            if result.untyped_storage()._cdata == tensor.untyped_storage()._cdata:
                exchange.received = result.clone()
        self._in_flight = [pair for pair in self._in_flight if pair[0].received is None]


class Simulation:
    """Stands in for the other ranks in one run of ours. With `improvise`, it makes up answers that `log` lacks."""

    def __init__(self, log: CollectiveLog | None, *, improvise: bool = False) -> None:
        self.matching = Matching(log.exchanges if log else [])
        self._improvise = improvise
        self._refused: str | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Simulates this thread's collectives. Raises CommunicationError for one that needs the other ranks."""
        self._refused = None
        with assigned(_thread, simulation=self, log=None):
            try:
                with _kernels.installed(), torch.autograd.set_multithreading_enabled(False):
                    yield
            except Exception as error:
                if self._refused is None or isinstance(error, CommunicationError):
                    raise
                raise CommunicationError(self._refused) from error

    def refuse(self, op: Any) -> CommunicationError:
        self._refused = f"{op} needs the other ranks"
        return CommunicationError(self._refused)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_place = op.overloadpacket.__name__.endswith("_")
        results = []
        for index, sent in enumerate(_listed(args[0])):
            target = sent if in_place else kwargs.get("out")
            if exchange := self.matching.match(_kind(op, args, sent), sent):
                result = (
                    exchange.answer(sent) if _input_matters(op, args) else exchange.received.to(sent.dtype, copy=True)
                )
            elif self._improvise:
                like = _listed(op(_on_meta(args[0]), *args[1:]))[index] if target is None else target
                result = torch.empty_like(like, device=sent.device).copy_(fold(sent, like.shape))
            else:
                raise self.refuse(op)
            results.append(result if target is None else target.copy_(result.view(target.shape)))
        return results if isinstance(args[0], list) else results[0]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _on_meta(value: Any) -> Any:
    return [each.to("meta") for each in value] if isinstance(value, list) else value.to("meta")


def _kind(op: Any, args: tuple[Any, ...], sent: Any) -> Hashable:
    """Returns a key that the in-place, out and coalesced forms of a collective share. The group comes last."""
    name = _SIMULATED.sub(r"\1", op.overloadpacket.__name__)
    return name, str(args[1:-1]), _group_name(args[-1]), tuple(sent.shape)


def _group_name(group: Any) -> str:
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return str(getattr(group, "group_name", group))


def _input_matters(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether this rank's input matters. That of a broadcast may be uninitialised on every rank but the source."""
    if not op.overloadpacket.__name__.startswith("broadcast"):
        return True
    return bool(torch._C._distributed_c10d._resolve_process_group(_group_name(args[-1])).rank() == args[1])


def _listening() -> list[CollectiveLog]:
    node = torch._C._current_autograd_node()
    logs = [_thread.log] if _thread.log else node.metadata.get(_LOG, ()) if node else ()
    return [log for log in logs if log.under is _thread.simulation]


def _kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    def real() -> Any:
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)

    simulation, name = _thread.simulation, op.overloadpacket.__name__
    if keys.has(torch._C.DispatchKey.Meta):
        return real()
    if name in _WAITS:
        result = args[0] if simulation else real()
        for log in list(_logs):
            if log.under is simulation:
                for each in _listed(args[0]):
                    log.note_arrival(each)
        return result
    if not can_be_simulated(op):
        if simulation:
            raise simulation.refuse(op)
        return real()
    with torch.no_grad():
        logs = [] if keys.has(torch._C.DispatchKey.CUDA) and torch.cuda.is_current_stream_capturing() else _listening()
        sent = [each.detach().clone() for each in _listed(args[0])] if logs else []
        result = simulation.run(op, args, kwargs) if simulation else real()
        for log in logs:
            for given, got in zip(sent, _listed(result), strict=True):
                log.note_start(Exchange(_kind(op, args, given), given), got)
    return result


class _Kernels:
    """Keeps our kernels registered while anyone needs them. Other threads of the program pass straight through."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._libraries = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._libraries.close()
                self._register()
            self._users += 1
        collected = False
        try:
            yield
        except GeneratorExit:  # The collector may run inside a kernel, which must then outlive it.
            collected = True
            raise
        finally:
            with self._lock:
                self._users -= 1
                if not (self._users or collected):
                    self._libraries.close()

    def _register(self) -> None:
        for namespace, ops in _communicating_ops().items():
            library = self._libraries.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            for op in ops:
                library.impl(op, functools.partial(_kernel, op), _KEY.name, with_keyset=True)


@functools.cache
def _communicating_ops() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in (*_FUNCTIONAL, "c10d", "symm_mem") and (name in _WAITS or name not in _LOCAL):
            packet = getattr(getattr(torch.ops, namespace), name)
            found.setdefault(namespace, []).append(getattr(packet, overload or "default"))
    return found


class _ThreadState(threading.local):
    simulation: Simulation | None = None
    log: CollectiveLog | None = None


_thread, _kernels = _ThreadState(), _Kernels()
_logs: weakref.WeakSet[CollectiveLog] = weakref.WeakSet()
