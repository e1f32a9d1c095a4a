"""The job is started once, and probed where it is held. The backends are eager, so no kernel has to be built."""

import json
import os
import random
import signal
import textwrap

import pytest
from command_line import diagnosis_in, start, torchblame, write

pytestmark = pytest.mark.usefixtures("used_before")

PLANTED = """
    import os, sys, torch, traceback
    from torch._dynamo.backends.common import aot_autograd

    aten = torch.ops.aten

    def planted(**wrong):
        table = {getattr(aten, name).default: function for name, function in wrong.items()}
        return aot_autograd(fw_compiler=lambda gm, inputs: gm, decompositions=table)

    def raising(x):
        raise NotImplementedError("no such kernel")

    with open("starts.txt", "a") as log:
        log.write("start\\n")
"""
TRAINING = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)

        def forward(self, x):
            h = self.norm(self.up(x))
            h = h.sin()  # sine
            return h.erf().sum()  # error function

    torch.manual_seed(0)
    net = Net()
    backend = planted({wrong})
    model = torch.compile(net, backend=backend) if sys.argv[1:] != ["eager"] else net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(4):
        model(torch.randn(8, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()
        os.environ["STEP"] = str(step)
    state = torch.cat([each.flatten().float() for each in net.state_dict().values()])
    with open("result.json", "w") as result:
        result.write(str([*state.tolist(), torch.rand(1).item()]))
"""
LOGGING = """
    from torch._dynamo.variables.builtin import BuiltinVariable

    def broken(self, tx, *args, **kwargs):
        raise AttributeError("Dynamo's own bug")

    BuiltinVariable.call_divmod = broken

    def report(loss, step):
        return loss.detach() * divmod(step, 2)[0]

    def train_step(x, step):
        loss = x.sin().sum()
        report(loss, step)  # guilty
        open("finished.txt", "w").close()
        return loss

    print("about to compile")
    torch.compile(train_step, backend="eager")(torch.ones(1), 3)
"""


@pytest.fixture(params=["forks", "in place"])
def host(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setenv("TORCHBLAME_NO_FORK", "1")
    return request.param


def diagnose(folder, script, *options):
    write(folder / "job.py", textwrap.dedent(PLANTED) + textwrap.dedent(script))
    result = torchblame("run", *options, "job.py", cwd=folder)
    assert "Traceback" not in result.stdout
    return diagnosis_in(folder), result


def blamed(diagnosis):
    return [(each["name"], each["source"][0]["text"].rpartition("# ")[2]) for each in diagnosis["culprits"]]


def probes_in(folder):
    lines = (folder / "torchblame-out" / ".torchblame" / "journal.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[2:]]


def test_a_wrong_result_is_proven_in_one_start(tmp_path, host):
    diagnosis, result = diagnose(tmp_path, TRAINING.format(wrong="erf=torch.tanh"), "--culprit-only")
    assert blamed(diagnosis) == [("aten.erf.default", "error function")]
    assert (diagnosis["starts"], diagnosis["replay"]["held"], diagnosis["replay"]["confirmed"]) == (1, True, False)
    assert not (tmp_path / "result.json").exists()
    assert "started once; it created starts.txt" in result.stdout
    assert "not confirmed in a fresh start" in result.stdout
    assert any(probe["outcome"].get("fresh") is False for probe in probes_in(tmp_path)) == (host == "forks")
    told = [result.stderr.index(words) for words in ("Wrong: in call 1", "The failure enters in", "Culprit, not")]
    assert told == sorted(told)
    assert told[-1] < result.stderr.index("Does the proof hold")


@pytest.mark.parametrize(
    ("wrong", "culprits"),
    [
        ("erf=torch.tanh", ["aten.erf.default"]),
        ("erf=raising", ["aten.erf.default"]),
        ("cos=torch.tanh", ["aten.cos.default"]),
        pytest.param(
            "erf=torch.tanh, cos=torch.tanh", ["aten.erf.default", "aten.cos.default"], marks=pytest.mark.slow
        ),
    ],
    ids=["a result", "an error", "a gradient", "two faults"],
)
def test_a_job_that_goes_on_ends_as_it_would_uncompiled(tmp_path, monkeypatch, wrong, culprits):
    """So the probes, in place, have left its parameters, buffers, gradients and random state alone."""
    monkeypatch.setenv("TORCHBLAME_NO_FORK", "1")
    diagnosis, result = diagnose(tmp_path, TRAINING.format(wrong=wrong), "--culprit-only", "--go-on")
    assert [name for name, _ in blamed(diagnosis)] == culprits, result.stdout
    assert (diagnosis["starts"], diagnosis["replay"]["went_on"]) == (1, True)
    cured = json.loads((tmp_path / "result.json").read_text())
    assert torchblame("probe", "job.py", "eager", cwd=tmp_path).returncode == 0
    assert cured == pytest.approx(json.loads((tmp_path / "result.json").read_text()), abs=1e-4)


def test_probes_in_place_use_up_none_of_pythons_random_numbers(tmp_path, monkeypatch):
    script = """
    import random

    @torch.library.custom_op("job::sampled", mutates_args=())
    def sampled(x: torch.Tensor) -> torch.Tensor:
        return x + 0 * random.random()

    sampled.register_fake(torch.empty_like)
    random.seed(0)
    torch.compile(lambda x: sampled(x).erf(), backend=planted(erf=torch.tanh))(torch.ones(3))
    open("next.txt", "w").write(str(random.random()))
    """
    monkeypatch.setenv("TORCHBLAME_NO_FORK", "1")
    assert diagnose(tmp_path, script, "--culprit-only", "--go-on")[0]["replay"]["went_on"]
    draws = random.Random(0)
    once, twice = [draws.random() for _ in range(3)][1:]
    assert float((tmp_path / "next.txt").read_text()) in (once, twice)  # The wrong call itself is made again.


@pytest.mark.slow
def test_a_confirming_start_waits_for_the_job_that_goes_on(tmp_path):
    script = """
    model = torch.compile(lambda x: x.erf(), backend=planted(erf=torch.tanh))
    for step in range(12):
        model(torch.ones(3))
        with open("metrics.csv", "a") as metrics:
            print(step, file=metrics)
    """
    write(tmp_path / "job.py", textwrap.dedent(PLANTED).partition("with open")[0] + textwrap.dedent(script))
    torchblame("run", "--culprit-only", "--go-on", "--confirm", "--jobs", 2, "job.py", cwd=tmp_path)
    assert diagnosis_in(tmp_path)["replay"]["confirmed"]
    assert (tmp_path / "metrics.csv").read_text().split() == [str(step) for step in range(12)]


@pytest.mark.slow
def test_ctrl_c_reaches_the_job_that_goes_on_and_the_verdict_stands(tmp_path):
    script = """
    torch.compile(lambda x: x.erf(), backend=planted(erf=torch.tanh))(torch.ones(3))
    try:
        print("training", flush=True)
        __import__("time").sleep(600)
    except KeyboardInterrupt:
        open("saved.pt", "w").close()
    """
    write(tmp_path / "job.py", textwrap.dedent(PLANTED) + textwrap.dedent(script))
    with start("run", "--go-on", "job.py", cwd=tmp_path) as process:
        next(line for line in process.stderr if line == "training\n")
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert (process.returncode, (tmp_path / "saved.pt").exists()) == (1, True)


def test_a_confirming_start_leaves_no_trace_and_one_op_in_two_graphs_is_one_cause(tmp_path):
    script = """
    def first(x):
        return x.erf()  # here

    def second(x):
        return (x + 1).erf()  # and here

    os.mkdir("results")
    for function in (first, second):
        torch.compile(function, backend=planted(erf=torch.tanh))(torch.ones(3))
    os.remove("old.pt")
    """
    (tmp_path / "old.pt").write_text("precious")
    diagnosis, result = diagnose(tmp_path, script, "--culprit-only", "--confirm")
    assert blamed(diagnosis) == [("aten.erf.default", "here")]
    assert [place["graph"] for place in diagnosis["culprits"][0]["elsewhere"]] == ["second"]
    assert "# and here, in the forward graph of second" in result.stdout
    assert (diagnosis["starts"], diagnosis["replay"]["confirmed"]) == (3, True)
    assert [(tmp_path / name).read_text() for name in ("old.pt", "starts.txt")] == ["precious", "start\n"]


def test_the_same_op_in_the_backward_pass_is_found_before_the_job_gets_there(tmp_path):
    script = """
    def model(x):
        y = x.cos()  # forward
        return y.sin()  # backward

    torch.compile(model, backend=planted(cos=torch.tanh))(torch.ones(3, requires_grad=True)).sum().backward()
    """
    (culprit,) = diagnose(tmp_path, script, "--culprit-only")[0]["culprits"]
    assert [(place["direction"], place["source"][0]["text"][-8:]) for place in culprit["elsewhere"]] == [
        ("backward", "backward")
    ]


def test_a_crash_in_dynamo_takes_a_handful_of_probes(tmp_path, host):
    diagnosis, result = diagnose(tmp_path, LOGGING, "--culprit-only")
    assert blamed(diagnosis)[0][1] == "guilty"
    assert (diagnosis["stage"], diagnosis["starts"]) == ("dynamo", 1)
    assert diagnosis["probes"] <= 11  # Two of them look for a setting, once the culprit has been told.
    assert result.stderr.index("Dynamo's own bug") < result.stderr.index("Which statement?")
    assert not (tmp_path / "finished.txt").exists()


def test_the_cure_for_a_crash_in_dynamo_covers_the_functions_that_it_passed_through(tmp_path):
    diagnosis, _ = diagnose(tmp_path, LOGGING, "--culprit-only", "--go-on")
    assert {culprit["fault"] for culprit in diagnosis["culprits"]} == {1}
    assert (tmp_path / "finished.txt").exists()


@pytest.mark.parametrize("flags", [[], ["--go-on"]])
def test_a_mistake_that_dynamo_is_the_first_to_meet_is_the_programs_own(tmp_path, flags):
    script = """
    def model(x):
        return x @ torch.ones(5, 5)

    torch.compile(model, backend="eager")(torch.ones(2, 3))
    """
    diagnosis, _ = diagnose(tmp_path, script, "--culprit-only", *flags)
    assert (diagnosis["verdict"], diagnosis["starts"]) == ("fails_without_compile", 1)
    assert "cannot be multiplied" in diagnosis["failure"]["message"]


def test_an_error_that_the_script_catches_does_not_stop_it(tmp_path):
    script = """
    try:
        torch.compile(torch.erf, backend=planted(erf=raising))(torch.ones(3))
    except Exception:
        torch.compile(torch.sin, backend="eager")(torch.ones(3))
    """
    diagnosis, result = diagnose(tmp_path, script, "--culprit-only")
    assert (diagnosis["verdict"], diagnosis["probes"]) == ("healthy", 1)
    assert "The script may catch this" in result.stderr


def test_the_error_with_which_checkpointing_stops_early_is_no_failure(tmp_path):
    script = """
    from torch.utils.checkpoint import checkpoint

    block = torch.compile(lambda x: x.sin(), backend=planted(cos=torch.tanh))  # guilty
    checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False).sum().backward()
    """
    diagnosis, result = diagnose(tmp_path, script, "--culprit-only")
    assert (blamed(diagnosis), diagnosis["starts"]) == ([("aten.cos.default", "guilty")], 1)
    assert ("/backward/" in diagnosis["culprits"][0]["id"], "Failed" in result.stderr) == (True, False)


@pytest.mark.slow
def test_a_job_that_outlives_a_passing_error_is_held_again_at_the_real_fault(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    write(library / "patient.py", "def retried(f):\n try: f()\n except Exception: f()")
    script = """
    sys.path.append("site-packages")
    from patient import retried

    errors = [OSError("busy")]

    def busy_once(gm, inputs):
        if errors:
            raise errors.pop()
        return gm

    retried(lambda: torch.compile(lambda x: x.neg(), backend=busy_once)(torch.ones(3)))
    torch.compile(lambda x: x.erf(), backend=planted(erf=torch.tanh))(torch.ones(3))  # guilty
    """
    diagnosis, _ = diagnose(tmp_path, script, "--culprit-only")
    assert (blamed(diagnosis), diagnosis["starts"]) == ([("aten.erf.default", "guilty")], 1)


def test_an_error_that_is_captured_at_exit_keeps_the_scripts_patches(tmp_path):
    script = """
    from torch._inductor.decomposition import decompositions

    decompositions[aten.erf.default] = raising
    try:
        torch.compile(lambda x: x.erf())(torch.ones(3))
    except Exception:
        if len(sys.argv) == 1:
            raise
    """
    diagnosis, _ = diagnose(tmp_path, script, "--culprit-only", "--only", "graph")
    assert (diagnosis["starts"], diagnosis["replay"]["held"]) == (1, False)
    assert "no such kernel" in (tmp_path / "torchblame-out" / "capture" / "capture.json").read_text()


def test_a_graph_is_told_from_its_siblings_by_its_shapes(tmp_path):
    script = """
    class Decoder(torch.nn.Module):
        def forward(self, tokens):
            return tokens.erf()

    backend = planted(erf=lambda x: x.tanh() if x.shape[1] == 1 else NotImplemented)
    model = torch.compile(Decoder(), backend=backend, dynamic=False)
    for length in (6, 1):
        model(torch.ones(1, length))
    """
    diagnosis, _ = diagnose(tmp_path, script, "--culprit-only")
    assert diagnosis["replay"]["call"] == (
        "call 2 of Decoder.forward (graph 2 of 2, for tokens [1, 1] where graph 1 has [1, 6])"
    )


@pytest.mark.slow
def test_a_probe_that_brings_the_held_job_down_leaves_the_search_to_the_capture(tmp_path, monkeypatch):
    script = """
    def fatal_when_held(x):
        if any(frame.name == "_hold" for frame in traceback.extract_stack()):
            os.abort()
        return x.tanh()

    backend = planted(erf=fatal_when_held)
    torch.compile(lambda x: x.erf(), backend=backend)(torch.ones(3))  # guilty
    """
    monkeypatch.setenv("TORCHBLAME_NO_FORK", "1")
    diagnosis, _ = diagnose(tmp_path, script, "--culprit-only")
    assert blamed(diagnosis) == [("aten.erf.default", "guilty")]
    assert (diagnosis["starts"], diagnosis["replay"]["held"]) == (1, False)


@pytest.mark.slow
def test_a_job_that_writes_files_and_dies_of_a_signal_keeps_its_folder(tmp_path):
    script = """
    os.mkdir("results")
    os.rename("old.pt", "results/older.pt")
    torch.save(torch.ones(1), "results/latest.pt")
    torch.compile(lambda x: x.erf(), backend=planted(erf=lambda x: os.abort()))(torch.ones(3))  # guilty
    os.remove("results/older.pt")
    """
    (tmp_path / "old.pt").write_text("precious")
    diagnosis, result = diagnose(tmp_path, script, "--culprit-only")
    assert blamed(diagnosis) == [("aten.erf.default", "guilty")]
    assert diagnosis["starts"] > 2
    assert sorted(os.listdir(tmp_path / "results")) == ["latest.pt", "older.pt"]
    assert [(tmp_path / name).read_text() for name in ("results/older.pt", "starts.txt")] == ["precious", "start\n"]
    assert "removed old.pt" in result.stdout


@pytest.mark.slow
def test_a_workaround_and_a_repro_need_no_second_start(tmp_path):
    diagnosis, _ = diagnose(tmp_path, TRAINING.format(wrong="erf=torch.tanh"))
    assert (diagnosis["workaround"]["tried_on"], diagnosis["repro"]["ops"]) == ("the captured call", 1)
    assert diagnosis["starts"] == 1


@pytest.mark.slow
def test_a_held_job_is_not_probed_again_once_a_probe_has_spent_its_gpu(tmp_path, monkeypatch):
    """On this mock of a GPU, the first probe in the held process faults."""
    monkeypatch.setenv("TORCHBLAME_NO_FORK", "1")
    script = """
    from torchblame.target.errors import device

    class Stream:
        waits = 0

        def synchronize(self):
            if self.waits or any(frame.name == "_status_of" for frame in traceback.extract_stack()):
                self.waits += 1
                raise RuntimeError("CUDA error: misaligned address")

        def query(self):
            return not self.waits or self.synchronize()

    stream = Stream()
    device.streams = lambda: [stream]
    torch.compile(lambda x: x.erf(), backend=planted(erf=torch.tanh))(torch.ones(3))  # here
    """
    diagnosis, result = diagnose(tmp_path, script, "--culprit-only")
    assert blamed(diagnosis) == [("aten.erf.default", "here")], result.stdout
    faulted = [each for each in probes_in(tmp_path) if (each["outcome"].get("failure") or {}).get("on_device")]
    assert (len(faulted), diagnosis["replay"]) == (1, None)
