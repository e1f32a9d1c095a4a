"""A fixture that writes a compiled call down as a script, and runs that."""

import pytest
import torch

from torchblame.model.programs.script import Script, write_definitions
from torchblame.target.capture.call import transcribe
from torchblame.target.compare.copies.snapshots import Snapshot
from torchblame.target.compare.reference.ambient import Ambient
from torchblame.target.origins import Graph


@pytest.fixture
def transcribed(tmp_path):
    """Calls a compiled function. Returns what its graph gave, its program, and a function that makes the call again."""

    def call(function, *args, **options):
        seen = {}

        def backend(gm, example_inputs):
            def run(*given):
                tensors = [each for each in given if isinstance(each, torch.Tensor)]
                copies = iter(Snapshot(tensors, whole_storage=True).copies()[0])
                before = [next(copies) if isinstance(each, torch.Tensor) else each for each in given]
                graph = Graph("model@test.py:1#0", "model", ())
                seen["transcript"] = transcribe(graph, gm, before, Ambient.now(frozenset()), None)
                seen["outputs"] = gm(*given)
                return seen["outputs"]

            return run

        torch.compiler.reset()
        torch.compile(function, backend=backend, fullgraph=True, **options)(*args)
        program, file = seen["transcript"].program, tmp_path / "tensors.pt"
        torch.save(seen["transcript"].stored, file)
        script, names = Script(lines=["# A replay"]), {}
        run = write_definitions(script, program, [repr(str(file))], result="return outputs")
        exec(compile(script.text, "<replay>", "exec"), names)
        return seen["outputs"], program, lambda wrap=lambda f: f: names[run](wrap(names[script.function]))

    return call
