"""Chooses where a function of this process is called in each probe."""

from pathlib import Path

from torchblame.driver.run.processes.launcher import FunctionHost
from torchblame.driver.run.processes.warm import WarmParent
from torchblame.model.protocol.places import Places
from torchblame.target.hosts.forking import obstacle_to_forking
from torchblame.target.hosts.function import FunctionCall, copy_this_process

_PICKLED = (
    "Probes were new processes, because {}. They had the call, torch's settings, and those statements and modules of "
    "yours that visibly change torch. A patch that was made in any other way was not in force."
)
_FORKED = (
    "Probes were forks of your process, which lack its threads and workers. If the call passes when you make it "
    "uncompiled yourself, put it into a script and use `torchblame run`."
)


def hosted(call: FunctionCall, scratch: Path, places: Places) -> FunctionHost:
    if obstacle := obstacle_to_forking():
        return FunctionHost(script=str(call.as_script(scratch)), note=_PICKLED.format(obstacle))
    return FunctionHost(copy=WarmParent(*copy_this_process(call, places)), caveat=_FORKED)
