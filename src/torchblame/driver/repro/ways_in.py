"""How a repro takes the job's own way into the compiler."""

from torchblame.model.front_ends import FrontEnd
from torchblame.model.programs.program import Program
from torchblame.model.programs.script import Script, identifiers, unused

_DEFINITIONS = {
    FrontEnd.PACKAGE: """def {name}(*args):
    module = type("Model", (torch.nn.Module,), {{"forward": lambda self, *args: {model}(*args)}})()
    package = torch._inductor.aoti_compile_and_package(torch.export.export(module, args){configs})
    return tuple(torch._inductor.aoti_load_package(package)(*args))""",
    FrontEnd.AOT_COMPILE: """@torch._dynamo.config.patch(enable_aot_compile=True)
def {name}(*args):
    return torch.compile({model}, fullgraph=True{keywords}).aot_compile((args, {{}}))(*args)""",
    FrontEnd.INDUCTOR: """def {name}(*args):
    graph = torch.fx.experimental.proxy_tensor.make_fx({model})(*args)
    return tuple(torch._inductor.compile(graph, list(args){options})(*args))""",
}
_NAMES = {FrontEnd.PACKAGE: "packaged", FrontEnd.AOT_COMPILE: "ahead_of_time", FrontEnd.INDUCTOR: "by_inductor"}
_IMPORTS = ("import torch", "import torch._dynamo")


def write_way_in(script: Script, program: Program, front_end: FrontEnd) -> str:
    """Defines a function that compiles and calls the model, and returns an expression for what to call.

    torch.compile obeys TORCH_COMPILE_DISABLE=1 by itself. Here the script has to.
    """
    name = unused(_NAMES[front_end], identifiers(script.text))
    options = [each.partition("=")[2] for each in program.keywords if each.startswith("options=")]
    script.add(
        _DEFINITIONS[front_end].format(
            name=name,
            model=script.function,
            keywords="".join(f", {each}" for each in program.keywords),
            configs="".join(f", inductor_configs={each}" for each in options),
            options="".join(f", {each}" for each in options),
        ),
        source=program.identity.caller,
    )
    script.gap()
    if _IMPORTS[0] in script.lines and not any(line.startswith(_IMPORTS[1]) for line in script.lines):
        script.lines[script.lines.index(_IMPORTS[0])] = _IMPORTS[1]  # It binds `torch` too.
    return f"{script.function} if torch._dynamo.config.disable else {name}"
