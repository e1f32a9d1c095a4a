"""The answer about a function's speed, which knows its folder and can show itself."""

from pathlib import Path

from torchblame.api.result import Showing
from torchblame.model.speed import diagnosis


class SpeedDiagnosis(Showing, diagnosis.SpeedDiagnosis, frozen=True, kw_only=True):
    """The fields of the diagnosis.json that `slow` writes, and the folder that holds it."""

    out: str

    @property
    def _rows(self) -> list[tuple[str, str]]:
        from torchblame.driver.report.speedtext import speed_rows

        return list(speed_rows(self, Path(self.out)))
