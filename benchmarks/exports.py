"""`torchblame run` on scripts that export. The machine should be otherwise idle.

It times the diagnosis of a fault in a package beside a plain run, each from an empty cache. With `--models`, it runs
healthy exports of three pretrained models instead, which needs transformers and downloads them.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bisector import CORPUS
from jobs import table_of

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "packaged",
    "microsoft/resnet-50": "decomposed, saved and loaded",
    "distilbert/distilgpt2": "with dynamic shapes",
}


def work(name: str) -> None:
    import torch
    from transformers import AutoModel

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, way = AutoModel.from_pretrained(name).eval(), MODELS[name]
    model.config.use_cache = False
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.pt2"
        if way == "packaged":
            requests = [torch.randint(1000, 20_000, (2, 16)) for _ in range(3)]
            torch._inductor.aoti_compile_and_package(torch.export.export(model, (requests[0],)), package_path=path)
            served = torch._inductor.aoti_load_package(path)
        elif way == "with dynamic shapes":
            requests = [torch.randint(1000, 20_000, sizes) for sizes in ((2, 16), (3, 9), (4, 30))]
            free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
            served = torch.export.export(model, (requests[0],), dynamic_shapes=(free,)).module()
        else:
            requests = [torch.randn(2, 3, 64, 64) for _ in range(3)]
            torch.export.save(torch.export.export(model, (requests[0],)).run_decompositions(), path)
            served = torch.export.load(path).module()
        for request in requests:
            served(request)


def healthy_models() -> None:
    print("| Model | Exported | Verdict | Calls compared |\n|---|---|---|---|")
    for name, way in MODELS.items():
        with tempfile.TemporaryDirectory() as out:
            command = ["run", "--culprit-only", "--out", out, __file__, "--work", name]
            subprocess.run([sys.executable, "-m", "torchblame", *command], stdout=sys.stderr, check=False)
            diagnosis = json.loads(Path(out, "diagnosis.json").read_text())
        print(f"| {name} | {way} | {diagnosis['verdict']} | {(diagnosis['tally'] or {}).get('compared')} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2])
    elif sys.argv[1:] == ["--models"]:
        healthy_models()
    else:
        table_of([CORPUS / "export" / "gesture_reader.py"])
