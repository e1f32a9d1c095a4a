"""`torchblame run` on healthy pretrained models of five families, each compiled with Inductor in four ways.

It needs transformers, and downloads the models. Name some of them to run only those.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = {
    "distilbert/distilgpt2": "text",
    "sentence-transformers/all-MiniLM-L6-v2": "text",
    "microsoft/resnet-50": "image",
    "facebook/dinov2-small": "image",
    "google-t5/t5-small": "translation",
}


def work(name: str) -> None:
    """Inference and a training step, in float32 and under bfloat16 autocast."""
    import torch
    from transformers import AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_pretrained(name)
    ids = torch.randint(1000, 20_000, (2, 16))
    inputs = {
        "text": {"input_ids": ids},
        "image": {"pixel_values": torch.randn(2, 3, 64, 64)},
        "translation": {"input_ids": ids, "decoder_input_ids": ids.flip(1)},
    }[MODELS[name]]
    model.config.use_cache = False
    compiled = torch.compile(model)
    for training in (False, True):
        for narrow in (False, True):
            model.train(training).zero_grad()
            with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16, enabled=narrow):
                hidden = compiled(**inputs).last_hidden_state.float()
            if training:
                torch.nn.functional.mse_loss(hidden, torch.randn_like(hidden)).backward()


def main(names: list[str]) -> None:
    print("| Model | Verdict | Calls compared | With gradients | Largest rounding |\n|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as out:
            command = ["run", "--culprit-only", "--timeout", "3600", "--out", out, __file__, "--work", name]
            subprocess.run([sys.executable, "-m", "torchblame", *command], stdout=sys.stderr, check=False)
            diagnosis = json.loads(Path(out, "diagnosis.json").read_text())
        tally = diagnosis["tally"] or {}
        largest = (tally.get("worst_rounding") or {}).get("distance") or 0
        counts = f"{tally.get('compared', 0)} | {tally.get('backward_compared', 0)}"
        print(f"| {name} | {diagnosis['verdict']} | {counts} | {largest:.0e} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2])
    else:
        main(sys.argv[1:] or list(MODELS))
