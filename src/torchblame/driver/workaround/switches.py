"""Writes the switches that make a job faster as one piece of code."""

import textwrap
from collections.abc import Sequence

from torchblame.driver.workaround.candidates import Edit, call_of_switch_off, joined
from torchblame.model.speed.diagnosis import Switch, Workaround


def edit_of(switches: Sequence[Switch], torch: str) -> Edit:
    return joined(
        [
            call_of_switch_off(each.description, each.off, torch)
            if each.off
            else Edit(each.description, each.imports, each.statements)
            for each in switches
        ]
    )


def speed_workaround_file(workaround: Workaround, torch: str) -> str:
    sentences = (
        f"Makes a job faster under torch.compile. What it does: {workaround.description}.",
        "Copy it next to your program, and import it at the top.",
        f"Tried on {workaround.tried_on}, with torch {torch}: {workaround.gain}.",
    )
    return "\n".join([*(f"# {line}" for text in sentences for line in textwrap.wrap(text, 110)), "", workaround.code])
