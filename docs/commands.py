"""Writes reference/commands.md from the command line's own definitions. A test checks that it is up to date."""

import inspect
from collections import defaultdict
from pathlib import Path

import click

from torchblame.cli import main

PAGE = Path(__file__).parent / "reference" / "commands.md"
_OPENING = """<!-- Written by docs/commands.py. Change the help in the code, and run that. -->
# Commands and options

```text
torchblame COMMAND [OPTIONS] SCRIPT [ARGS...]
torchblame COMMAND [OPTIONS] -m MODULE [ARGS...]
torchblame COMMAND [OPTIONS] -- PROGRAM [ARGS...]
```

Options go before the script, since all that follows it is the script's own. `replay` takes the folder of a capture in
place of a script. `start`, `good`, `bad`, `skip`, `end` and `demo` take neither.

The answer goes to standard output, and progress to standard error. A program's Python must have torchblame installed,
and must not be started with `-I`, `-E` or `-S`. Every probe reads the same standard input, unless that is a terminal.
A pipe is always read, so add `< /dev/null` inside `... | while read`.

A run *fails* if it exits with a status other than 0, is killed by a signal, outlasts the timeout, or has a compiled
call that disagrees with eager. Status 125, SIGKILL, SIGTERM and SIGHUP count neither way.

| Verdict | Meaning | Exit status |
|---|---|---|
| `healthy` | the script passes, and what was checked agrees | 0 |
| `expected_difference` | its check fails only on rounding or another random stream | 0 |
| `fault`, `slow` | compiling causes the failure, or costs time that it need not | 1 |
| | wrong usage | 2 |
| `fails_without_compile` | the script fails on its own | 3 |
| `inconclusive` | [see why](../troubleshooting.md) | 4 |

`trace` exits with 0 if a graph was recorded, even if the script failed, and with 4 if none was. `decisions` exits
with 4 if nothing was compiled. `good`, `bad` and `skip` exit with 0 until the last step, and then by the verdict.
"""


def _written(option: click.Option) -> str:
    metavar = option.metavar or ("" if option.is_flag else option.type.name.upper())
    return ", ".join(f"`{name} {metavar}`".replace(" `", "`") for name in (*option.opts, *option.secondary_opts))


def _effect(option: click.Option) -> str:
    default = f" [default: {option.default}]" if option.show_default else ""
    return f"{option.help}{' May be repeated.' * option.multiple}{default}"


def page() -> str:
    commands, takers = [], defaultdict(list)
    for name, command in main.commands.items():
        summary = inspect.cleandoc(command.help or "").partition("\n\n")[0]
        commands.append(f"| `{name}` | {summary} |")
        for option in (each for each in command.params if isinstance(each, click.Option)):
            takers[_written(option), _effect(option)].append(name)
    options = [
        f"| {option} | {'all' if len(names) == len(commands) else ', '.join(names)} | {effect} |"
        for (option, effect), names in takers.items()
    ]
    tables = ["## Commands\n", "| Command | Does |\n|---|---|", *commands]
    tables += ["\n## Options\n", "| Option | Of | Effect |\n|---|---|---|", *options]
    return "\n".join([_OPENING, *tables, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
