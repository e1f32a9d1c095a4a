"""The names in the output folder."""

DEFAULT_FOLDER = "torchblame-out"
DIAGNOSIS, FAILING_PLAN, PASSING_PLAN = "diagnosis.json", "failing-plan.json", "passing-plan.json"
WORKAROUND, REPRO, REPRO_DATA, ISSUE = "workaround.py", "repro.py", "repro-data.pt", "issue.md"
TRACE, REPORT, GRAPHS = "trace.json", "report.html", "graphs"
EXAMPLE = "example.py"
STATE, EARLIER, KEPT = ".torchblame", "earlier", "kept"
RESULTS = (DIAGNOSIS, FAILING_PLAN, PASSING_PLAN, WORKAROUND, REPRO, REPRO_DATA, ISSUE, TRACE, REPORT)
