# A workaround for a fault in torch.compile: lowering aten.neg.default.
# What it does: switch off only the lowering aten.neg.default.
# Copy it next to your program, and import it at the top. It was verified with torch 2.13.0+cpu.

import torchblame

torchblame.switch_off(
    "lowering:model@main.py/forward/neg/aten.neg.default",
    torch="2.13.0+cpu",
)
