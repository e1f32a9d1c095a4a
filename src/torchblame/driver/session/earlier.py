"""Makes way for a new search's results, and says where the last one's have gone."""

from pathlib import Path

import click

from torchblame.driver.report.text import printable, short
from torchblame.driver.run.folder import Folder
from torchblame.driver.run.journal import Journal


def make_way(folder: Folder, record: Journal, *, captures: bool) -> Path | None:
    """Sets aside whatever is not of the search in `record`, whose own results stay until each is written again.

    Call it once the journal has been started or resumed, so that no journal speaks of a capture which is gone.
    """
    with_capture = captures and not record.has_capture
    return folder.set_aside((), with_capture=with_capture) if record else folder.set_aside(with_capture=with_capture)


def tell_where(earlier: Path | None) -> None:
    if earlier:
        click.echo(printable(f"The earlier results have been moved to {short(earlier)}."), err=True)
