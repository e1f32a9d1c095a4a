"""A planted lowering, reached through each way into Inductor that is not torch.compile's own."""

import os
import subprocess
import sys
import textwrap

import pytest
from command_line import diagnosis_in, torchblame, write

pytestmark = pytest.mark.usefixtures("used_before")
slow = pytest.mark.slow

OPENING = """
    import os, torch, torch._inductor.compile_fx
    from torch._inductor import lowering
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
    lowering.lowerings[aten.erf.default] = lowering.lowerings[aten.cos.default]

    class Net(torch.nn.Module):
        def forward(self, x):
            x = x.sin() * getattr(self, "scale", 1)
            return (x.erf(),)  # guilty

    net, x = Net(), torch.linspace(-1, 1, 8)
    traced = lambda: make_fx(net, record_stack_traces=True)(x)
"""
WAYS = {
    "aot_compile": """
        torch._dynamo.config.enable_aot_compile = True
        torch.compile(lambda x: net(x), fullgraph=True).aot_compile(((x,), {})).save_compiled_function("net.bin")
        with open("net.bin", "rb") as file:
            served = torch.compiler.load_compiled_function(file, f_globals=globals())
    """,
    "package": """
        net.register_buffer("scale", torch.ones(8))
        program = torch.export.export(net, (x,))
        served = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    """,
    "compile": "served = torch._inductor.compile(torch.export.export(net, (x,)).module(check_guards=False), [x])",
    "compile_fx": "served = torch._inductor.compile_fx.compile_fx(traced(), [x])",
    "standalone_compile": """
        artifact = torch._inductor.standalone_compile(traced(), [x], dynamic_shapes="from_example_inputs")
        artifact.save(path="piece", format="binary")
        served = torch._inductor.CompiledArtifact.load(path="piece", format="binary")
    """,
}
FRAMEWORK = """
    from torch.fx.passes.split_module import split_module

    folder = os.path.join(os.environ["XDG_CACHE_HOME"], "framework")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")

    class Pieces(torch.fx.Interpreter):
        def call_module(self, name, args, kwargs):
            piece, path = self.fetch_attr(name), os.path.join(folder, name)
            result = piece(*args)
            if os.path.exists(path):
                compiled = torch._inductor.CompiledArtifact.load(path=path, format="binary")
            else:
                compiled = torch._inductor.standalone_compile(piece, list(args), dynamic_shapes="from_example_inputs")
                compiled.save(path=path, format="binary")
            self.module.__dict__[name] = lambda *args: torch.utils._pytree.tree_leaves(compiled(*args))[0]
            return result

    def backend(gm, inputs):
        places = {node: place for place, node in enumerate(gm.graph.nodes)}
        whole = split_module(gm, gm, lambda node: int(node.target == "erf"))
        Pieces(whole).run(*inputs)
        return whole

    served = torch.compile(net, backend=backend)
"""


def diagnose(folder, way, *options):
    write(folder / "job.py", textwrap.dedent(OPENING) + textwrap.dedent(way) + "\nserved(x)\n")
    result = torchblame("run", *options, "job.py", cwd=folder)
    diagnosis = diagnosis_in(folder)
    assert (diagnosis["verdict"], diagnosis["stage"]) == ("fault", "inductor"), result.stdout
    first = diagnosis["culprits"][0]
    assert (first["kind"], first["name"]) == ("lowering", "aten.erf.default"), result.stdout
    assert first["source"][0]["text"].endswith("# guilty"), result.stdout
    return diagnosis


@pytest.fixture(autouse=True)
def own_graph_caches(monkeypatch):
    """The planted fault is not in torch's cache key."""
    monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", os.urandom(8).hex())


@pytest.mark.parametrize("way", [pytest.param(way, marks=() if way == "standalone_compile" else slow) for way in WAYS])
def test_the_lowering_is_found_with_no_check_in_the_script(tmp_path, way):
    assert diagnose(tmp_path, WAYS[way], "--culprit-only", "--no-confirm")["replay"]["held"]


@slow
@pytest.mark.parametrize(
    ("way", "call"),
    [("aot_compile", ".aot_compile("), ("package", "aoti_load_package("), ("compile_fx", "_inductor.compile(")],
)
def test_the_repro_takes_the_same_way_in(tmp_path, way, call):
    diagnosis = diagnose(tmp_path, WAYS[way])
    repro = tmp_path / "torchblame-out" / "repro.py"
    assert diagnosis["workaround"] and diagnosis["repro"]["fresh"]
    assert call in repro.read_text()
    assert subprocess.run([sys.executable, repro], env=os.environ | {"TORCH_COMPILE_DISABLE": "1"}).returncode == 0


@slow
def test_no_probe_writes_a_frameworks_cache_or_is_answered_from_it(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert diagnose(work, FRAMEWORK, "--culprit-only", "--confirm")["replay"]["confirmed"]
    assert sorted(each.name for each in (tmp_path / "cache").rglob("*") if each.is_file()) == ["submod_0", "submod_1"]
    check = textwrap.dedent(OPENING) + textwrap.dedent(FRAMEWORK) + "\nassert served(x)[0].allclose(x.sin().cos())"
    subprocess.run([sys.executable, "-c", check], cwd=work, check=True)


@slow
def test_a_fault_of_the_cpp_wrapper_is_the_packages_and_has_its_line(tmp_path):
    script = textwrap.dedent(OPENING).replace(
        "lowering.lowerings[aten.erf.default] = lowering.lowerings[aten.cos.default]",
        "right, wrong = lowering.lowerings[aten.erf.default], lowering.lowerings[aten.cos.default]\n"
        "lowering.lowerings[aten.erf.default] = lambda x: (wrong if lowering.V.graph.cpp_wrapper else right)(x)",
    )
    write(tmp_path / "job.py", script + textwrap.dedent(WAYS["package"]) + "\nserved(x)\n")
    result = torchblame("run", "--culprit-only", "job.py", cwd=tmp_path)
    first = diagnosis_in(tmp_path)["culprits"][0]
    assert (first["kind"], first["ops"]) == ("package", ["aten.erf.default"]), result.stdout
    assert first["source"][0]["text"].endswith("# guilty"), result.stdout


@slow
def test_a_function_compiled_ahead_of_time_without_inductor_can_be_probed(tmp_path):
    script = """
        import torch

        torch._dynamo.config.enable_aot_compile = True
        x = torch.ones(3)
        served = torch.compile(lambda x: x.sin(), fullgraph=True, backend="aot_eager").aot_compile(((x,), {}))
        print(served(x))
    """
    write(tmp_path / "job.py", script)
    result = torchblame("probe", "job.py", cwd=tmp_path)
    assert (result.returncode, "0.8415" in result.stdout) == (0, True), result.stderr
