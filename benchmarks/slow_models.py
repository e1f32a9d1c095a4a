"""What `torchblame slow` finds in three pretrained models, as their libraries compile them.

For the first, it also times the calls with and without the edit that is suggested. Each run starts from an empty cache.
It needs transformers and accelerate, and downloads the models. The machine should be otherwise idle.
"""

import re
import tempfile
from pathlib import Path

from jobs import from_nothing

EMBEDDING = """
import time
from transformers import pipeline

embed = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
{compiling}
words = "the quick brown fox jumps over a lazy dog near some river bank".split() * 3
started = time.perf_counter()
for step in range(300):
    embed(" ".join(words[: 4 + step * 7 % 30]), return_tensors=True)
print(f"the calls took {{time.perf_counter() - started:.1f}} s")
"""
WHOLE, EACH_LAYER = "embed.model.compile()", "for layer in embed.model.encoder.layer: layer.compile()"
GENERATING = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = torch.compile(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
for prompt in ("The river", "A lazy dog", "Once upon a time"):
    model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24, do_sample=False)
"""
TUNING = """
import torch
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=4)
model.dinov2.requires_grad_(False)
rows = [{"pixel_values": torch.randn(3, 56, 56), "labels": row % 4} for row in range(64)]
arguments = TrainingArguments(
    "tuned", max_steps=40, per_device_train_batch_size=4, torch_compile=True, use_cpu=True, save_strategy="no"
)
Trainer(model, arguments, train_dataset=rows).train()
"""


def output_of(script: str, command: list[str]) -> str:
    with tempfile.TemporaryDirectory() as work:
        (job := Path(work, "job.py")).write_text(script)
        return from_nothing(job, command, Path(work, "run")).output


def main() -> None:
    for script in (EMBEDDING.format(compiling=WHOLE), GENERATING, TUNING):
        print(output_of(script, ["-m", "torchblame", "slow"]), flush=True)
    for compiling in (WHOLE, EACH_LAYER):
        output = output_of(EMBEDDING.format(compiling=compiling), [])
        took = re.search(r"the calls took .*", output)
        print(f"{compiling}: {took[0] if took else output}", flush=True)


if __name__ == "__main__":
    main()
