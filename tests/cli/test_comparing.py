"""Verdicts that rest on the comparison with eager. The backends are eager, so no kernel has to be built."""

import json

import pytest
from command_line import diagnosis_in, torchblame, write

pytestmark = pytest.mark.usefixtures("used_before")

BAD_GRADIENT = """
    import torch
    from torch._dynamo.backends.common import aot_autograd

    wrong = {torch.ops.aten.cos.default: lambda x: x.sin()}
    backend = aot_autograd(fw_compiler=lambda gm, inputs: gm, decompositions=wrong)

    def model(x):
        y = x.exp()
        return y.sin()  # guilty

    compiled = torch.compile(model, backend=backend)
    for step in range(3):
        result = compiled(torch.linspace(0, 1, 50, requires_grad=True))
        if step == 1:
            result.sum().backward()
"""


def diagnose(folder, script, *options):
    write(folder / "main.py", script)
    result = torchblame("run", "--culprit-only", *options, "main.py", cwd=folder)
    return diagnosis_in(folder), result.stdout


def test_calls_that_are_not_selected_are_counted_and_the_blind_spot_is_named(tmp_path):
    diagnosis, printed = diagnose(tmp_path, BAD_GRADIENT, "--check-every", 2)
    assert (diagnosis["verdict"], diagnosis["probes"]) == ("healthy", 1)
    assert "compared with eager: 2" in printed
    assert "1 not selected" in printed
    assert "Dynamo's own tracing" in printed


@pytest.mark.slow
def test_a_call_above_the_capture_limit_is_searched_where_it_is_held(tmp_path):
    diagnosis, printed = diagnose(tmp_path, BAD_GRADIENT, "--capture-limit", 0)
    assert (diagnosis["summary"], diagnosis["replay"]["folder"]) == ("wrong gradient, in a decomposition", "")
    assert diagnosis["culprits"][0]["source"][0]["text"].endswith("# guilty")
    assert "--capture-limit is 0" in printed
    assert "shown in the job itself, held at call 2 of model" in printed
    assert not (tmp_path / "torchblame-out" / "capture").exists()


@pytest.mark.slow
def test_the_whole_callable_shows_a_stale_graph(tmp_path):
    script = """
    import torch

    mode = {"factor": 2}

    def scale(x):
        y = x.sin()
        return y * mode["factor"]  # guilty

    compiled = torch.compile(scale, backend="eager", options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    for mode["factor"] in (2, 3):
        compiled(torch.ones(3))
    """
    diagnosis, printed = diagnose(tmp_path, script, "--whole-callable")
    assert [culprit["name"] for culprit in diagnosis["culprits"]] == ["missing guard in scale"], printed
    assert "call 2 of scale" in printed
    assert "failing-plan.json --whole-callable main.py" in printed


@pytest.mark.slow
def test_a_check_that_no_rounding_could_pass_is_too_strict(tmp_path):
    script = """
    import torch
    from torch._dynamo.backends.common import aot_autograd

    reordered = {torch.ops.aten.sum.default: lambda x: x.view(100, -1).sum(0).sum(0)}
    backend = aot_autograd(fw_compiler=lambda gm, inputs: gm, decompositions=reordered)
    torch.manual_seed(0)
    for x in torch.randn(5, 10_000):
        assert torch.equal(torch.compile(lambda x: x.sum(), backend=backend)(x), x.sum())
    """
    diagnosis, printed = diagnose(tmp_path, script)
    assert diagnosis["summary"] == "the script's check is stricter than rounding allows", printed
    assert "which is rounding" in " ".join(printed.split())


@pytest.mark.parametrize("closed", ["[]", '["graph"]'])
def test_an_endless_job_ends_soon_after_the_call_that_its_plan_names(tmp_path, closed):
    script = """
    import itertools, torch
    from torchblame.target.agent import stop_after

    def flip(x):
        return x.neg()

    stop_after.GRACE = 0
    compiled = torch.compile(flip, backend="eager")
    for step in itertools.count(1):
        print(step)
        compiled(torch.ones(1))
        assert step < 50
    """
    write(tmp_path / "main.py", script)
    write(tmp_path / "plan.json", f'{{"format": 1, "plan": {{"until": ["flip", 3], "closed": {closed}}}}}')
    result = torchblame("probe", "--plan", "plan.json", "main.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[-1] in ("4", "5")


def test_a_hunch_is_compared_with_eager_on_request_and_otherwise_says_that_it_was_not(tmp_path):
    write(tmp_path / "main.py", BAD_GRADIENT)
    hunch = ["--off", "setting:dynamo.capture_scalar_outputs=True"]
    blind = torchblame("probe", *hunch, "main.py", cwd=tmp_path)
    assert (blind.returncode, "give --compare" in blind.stderr) == (0, True)
    compared = torchblame("probe", "--compare", *hunch, "main.py", cwd=tmp_path)
    assert (compared.returncode, "has other values than in eager" in compared.stderr) == (1, True)
    assert "give --compare" not in compared.stderr


def test_a_cure_that_adds_graph_breaks_does_not_end_a_job_sooner(tmp_path):
    script = """
    import itertools, torch
    from torchblame.target.agent import stop_after

    def pieces(x):
        x = x.neg()
        torch._dynamo.graph_break()
        x = x + x.sum().item()
        return x * x.max().item()

    stop_after.GRACE = 0
    compiled = torch.compile(pieces, backend="eager")
    for step in itertools.count(1):
        print(step)
        compiled(torch.ones(1))
        assert step < 50
    """
    write(tmp_path / "main.py", script)
    plan = {
        "until": ["pieces, resumed after a graph break", 12],
        "watch": ["eager"],
        "off": ["setting:dynamo.capture_scalar_outputs=False"],
    }
    write(tmp_path / "plan.json", json.dumps({"format": 1, "plan": plan}))
    result = torchblame("probe", "--plan", "plan.json", "main.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[-1] in ("13", "14")


def test_what_a_forked_worker_could_not_compare_is_no_health(tmp_path):
    script = """
        import multiprocessing, torch

        @torch.compile(backend="eager")
        def noisy(x):
            torch.ops.aten._print("an effect")
            return x + 1

        torch.compile(torch.sin, backend="eager")(torch.ones(2))
        worker = multiprocessing.get_context("fork").Process(target=noisy, args=(torch.ones(2),))
        worker.start()
        worker.join()
    """
    diagnosis, _ = diagnose(tmp_path, script)
    assert diagnosis["verdict"] == "inconclusive"
    assert "results of noisy were never" in diagnosis["summary"]
    assert diagnosis["tally"]["compared"] == 1
