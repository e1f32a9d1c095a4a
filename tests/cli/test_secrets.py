"""Secrets of the command line stay out of what is shared."""

import base64
import gzip
import re
import sys

import pytest
from command_line import diagnosis_in, torchblame, write

from torchblame.driver.report.secrets import masked
from torchblame.model.workload import Form, Workload


def workload_of(*args):
    return Workload(Form.SCRIPT, "train.py", args, "/job")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (["--token", "abc", "--steps", "3"], ["--token", "***", "--steps", "3"]),
        (["--hub_token=a.b*c(d"], ["--hub_token=***"]),
        (["--db-password", "-two words=é"], ["--db-password", "***"]),
        (["+logger.apiKey=abcdefgh", "HF_TOKEN='xyz'"], ["+logger.apiKey=***", "HF_TOKEN='***'"]),
        (["-c", "python t.py --secret 'a b'; echo done"], ["-c", "python t.py --secret '***'; echo done"]),
        (["-c", "HF_TOKEN=xyz python t.py"], ["-c", "HF_TOKEN=*** python t.py"]),
        (["--db", "postgres://me:p@ss@localhost/runs"], ["--db", "postgres://me:***@localhost/runs"]),
        (["http://localhost/data?rows=2&token=abc"], ["http://localhost/data?rows=2&token=***"]),
        (["-H", "Authorization: Bearer abc.def"], ["-H", "Authorization: Bearer ***"]),
        (["--model_args", "pretrained=gpt2,token=abc,x=1"], ["--model_args", "pretrained=gpt2,token=***,x=1"]),
        (["--env=WANDB_API_KEY=abc", "--set=hub.token=xyz"], ["--env=WANDB_API_KEY=***", "--set=hub.token=***"]),
        (["--config", '{"api_key": "a b", "n": 1}'], ["--config", '{"api_key": "***", "n": 1}']),
        (["X-Api-Key: abc", "Authorization: Basic eHl6"], ["X-Api-Key: ***", "Authorization: Basic ***"]),
        (["WANDB.API_KEY", "abc"], ["WANDB.API_KEY", "***"]),
        (["https://Zq8xLm3Vt9@localhost/a?sig=Rb7%2Fk2mQ"], ["https://***@localhost/a?sig=***"]),
        (["--key", "Zq8xLm3Vt9", "AWS_KEY=Rb7k2mQp"], ["--key", "***", "AWS_KEY=***"]),
        (["hf_" + "a1" * 17], ["***"]),
    ],
)
def test_a_secret_is_masked_however_it_is_passed(given, shown):
    assert masked(workload_of(*given), workload_of(*given)) == workload_of(*shown)


@pytest.mark.parametrize(
    "words",
    [
        ["--max-tokens", "100", "--tokenizer", "gpt2", "--pad_token", "<pad>", "eos_token=</s>"],
        ["--sort-key", "length", "--use-auth-token", "--steps", "3", "--token=False", "--password", ""],
        ["--num-pass", "3", "--key", "validation", "--monkey", "model_v2_large", '{"eos_token": "</s>"}'],
        ["-c", "key = torch.randn(2,4,8); token = logits.argmax(-1); f(token=g(1))"],
        ["The secret: attention is all", "Predict this token: Paris", '{"image_token": "<image>", "num_token": 512}'],
        ["--sort-key", "val_top1_acc", "--pass", "fuse_conv2d_bn", "--task", "one_token", "data/wiki.txt"],
        [":".join(f"/data/shard{number}" for number in range(7000))],
        ["--prompt", "a token of thanks", "http://localhost:8000/a@b"],
    ],
)
def test_other_arguments_are_kept(words):
    assert masked(workload_of(*words), workload_of(*words)) == workload_of(*words)


def test_only_a_long_secret_is_masked_outside_the_command_line():
    workload = workload_of("--token", "12", "--password", "hunter22x")
    texts = {"401 for hunter22x.": ["401 for hunter#x", "line 12"]}
    assert masked(texts, workload) == {"401 for ***.": ["401 for ***", "line 12"]}


def test_no_result_holds_the_secret_and_the_job_still_gets_it(tmp_path):
    secret = "s3<r&t_value"
    job = """
        import sys, torch

        def backend(gm, inputs):
            raise ValueError(f"refused {sys.argv[2]}")

        assert len(sys.argv[2]) == 12
        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))
    """
    write(tmp_path / "job.py", job)
    torchblame("run", "--reduce-seconds", 0, "--", sys.executable, "job.py", "--token", secret, cwd=tmp_path)
    diagnosis = diagnosis_in(tmp_path)
    assert (diagnosis["verdict"], diagnosis["failure"]["message"]) == ("fault", "refused ***")

    out = tmp_path / "torchblame-out"
    texts = {name: (out / name).read_text() for name in ("diagnosis.json", "trace.json", "report.html", "issue.md")}
    (packed,) = re.findall(r"H4sI[\w+/=]+", texts["report.html"])
    texts["the explorer"] = gzip.decompress(base64.b64decode(packed)).decode()
    assert [name for name, text in texts.items() if "t_value" in text] == []
