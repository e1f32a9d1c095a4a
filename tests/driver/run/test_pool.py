"""The pool, with a launcher that starts nothing."""

import shutil
import threading
from pathlib import Path

from torchblame.driver.run import journal
from torchblame.driver.run.allowance import Limits
from torchblame.driver.run.folder import claimed
from torchblame.driver.run.pool import Pool
from torchblame.model.checks.options import CheckOptions
from torchblame.model.decisions.plan import COMPARED
from torchblame.model.programs import capture
from torchblame.model.protocol.outcome import Outcome
from torchblame.model.protocol.probing import Progress, Request
from torchblame.model.workload import Form, Workload

SAMPLE = Path(__file__).parents[2] / "samples" / "capture-1"


class FailingOnRepeats:
    def __init__(self):
        self.files, self.release = None, lambda limit, hold: None
        self.cancelled, self.together = threading.Event(), threading.Barrier(2, timeout=300)

    def launch(self, request, limit, **options):
        if request.attempt == 0:
            return Outcome()
        shutil.copytree(SAMPLE, options["capture"].folder)
        self.together.wait()
        return Outcome(failure=capture.load(SAMPLE).failure)


def test_repeats_of_the_first_run_may_capture_the_call_at_once(tmp_path):
    with claimed(tmp_path) as folder:
        header = journal.header_for(Workload(Form.COMMAND, "true", (), str(tmp_path)), "2.13.0", None, CheckOptions())
        pool = Pool(FailingOnRepeats(), journal.start(folder.journal, header), Progress(), Limits(jobs=2), folder)
        pool.run([Request(COMPARED, fresh=True)])
        outcomes = pool.run([Request(COMPARED, attempt, fresh=True) for attempt in (1, 2)])
        assert [outcome.capture for outcome in outcomes] == [capture.load(folder.capture)] * 2
