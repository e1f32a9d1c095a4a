"""Notes what a run in the program's own precision drew at random, and what it fed to ops that jump."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchblame.target.compare.reference.ambient import RandomState
from torchblame.target.compare.reference.interception import Interceptor, Site
from torchblame.target.compare.trials import economies
from torchblame.target.compare.trials.accuracy import is_seeded, multiplies
from torchblame.target.compare.trials.attention import HiddenMask, drops_out
from torchblame.target.compare.trials.jumps import jump_of

_DROPOUT = torch.ops.aten.native_dropout.default


def kind_of_draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the op to count a draw under. Which op makes a dropout mask depends on the dtype and the device."""
    return _DROPOUT if op is torch.ops.aten.bernoulli_.float or drops_out(op, args, kwargs) else op


class RandomDraws(Interceptor):
    def __init__(self, devices: frozenset[Any]) -> None:
        super().__init__()
        self.devices = devices
        self.draws: dict[Site, Any] = {}
        self.hidden: dict[Site, HiddenMask] = {}

    def keep(self, tensor: Any) -> Any:
        return tensor.clone()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_seeded(op):
            return op(*args, **kwargs)
        site, state = self.site(kind_of_draw(op, args, kwargs)), RandomState.of(self.devices)
        result = op(*args, **kwargs)
        if not state.has_moved():  # Attention is marked as random even with no dropout.
            return result
        if multiplies(op):  # A fused op keeps its mask to itself, but the generator's state decides it.
            self.draws[site] = torch.cat(list(state.states.values()))
            if site[0] is _DROPOUT:
                self.hidden[site] = HiddenMask(op, args, kwargs, state)
        else:
            self.draws[site] = tree_map_only(torch.Tensor, self.keep, result[1] if op is _DROPOUT else result)
        return result

    def same_as(self, other: "RandomDraws") -> bool:
        """Whether both drew the same numbers, by any op: a mask may come from `native_dropout` or `bernoulli_`."""
        mine, theirs = ([tree_leaves(draw)[0] for draw in each.draws.values()] for each in (self, other))
        return len(mine) == len(theirs) and all(
            a.shape == b.shape and bool((a == b).all()) for a, b in zip(mine, theirs, strict=True)
        )

    def repeat(self, op: Any, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the recorded draw of this site. In float64 the op would draw other numbers from the same state."""
        if site not in self.draws:
            state = RandomState.of(self.devices)
            result = op(*args, **kwargs)
            if state.has_moved():
                raise LookupError(f"{op} draws random numbers only in float64")
            return result
        if multiplies(op):
            raise LookupError(f"{op} does not tell which numbers it drew")
        if site in self.hidden:
            draw = self.hidden[site].reveal().view(args[0].shape)
        else:
            draw = tree_map_only(torch.Tensor, torch.clone, self.draws[site])
        if op is _DROPOUT:
            draw = draw.to(args[0].device, torch.bool)
            return args[0] * draw / ((1 - args[1]) or 1), draw
        return kwargs.get("out", args[0]).copy_(draw) if op._schema.is_mutable else draw


class Reseeding(Interceptor):
    """Starts every random op from one state, so that it does not matter in which order they run."""

    def __init__(self, state: RandomState) -> None:
        super().__init__()
        self.state = state

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_seeded(op):
            self.state.restore()
        return op(*args, **kwargs)


class Recording(RandomDraws):
    def __init__(self, devices: frozenset[Any], economy: economies.Economy = economies.NONE) -> None:
        super().__init__(devices)
        self.economy = economy
        """How the reference runs that go by this recording save memory."""
        self.operands: dict[Site, list[Any]] = {}
        self.margins: dict[Site, Any] = {}
        """How far rounding may have moved the operands. The first float64 run works that out."""
        self.ranks = False
        """Whether an op gave positions by rank, as `argmax` and `topk` do."""

    def keep(self, tensor: Any) -> Any:
        if not self.economy.device:
            return tensor.clone()
        economies.need_host_memory(tensor.nbytes)
        return tensor.to(self.economy.device, copy=True)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if jump := jump_of(op, args, kwargs):
            self.operands[self.site(op)] = [self.keep(operand) for operand in jump.operands]
            self.ranks = self.ranks or jump.ranks
        return super().run(op, args, kwargs)
