"""Peak private memory with a large `hf:` model, above the same job with a tiny one, in a real POC.

Private is what no other process shares (USS), so the pages of a mapped file count for a process that alone has them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from sitefold.config.job import open_job
from sitefold.runs.job_copy import copy_job

WIDTH, INNER, WORDS = 1024, 2816, 1000
LAYER_BYTES = 4 * (4 * WIDTH**2 + 3 * WIDTH * INNER)
COMMON = {"data.name": "text", "train.device": "cpu", "train.batch_size": 4, "train.steps": 2, "train.lr": 1e-4}
COMMON |= {"train.momentum": 0.0, "federation.sites": 1, "federation.rounds": 2, "federation.site_timeout": 300}
CASES = {
    "lora": {"lora.rank": 8, "train.engine": "deepspeed", "deepspeed.zero_stage": 3, "train.ranks": 4}
    | {"federation.rounds": 1},  # each pass gathers the whole base on every rank, which is slow on a CPU
    "whole": {"train.ranks": 1},
}
ROLES = {
    "sitefold.rank": "rank",
    "sitefold.flare.agent": "agent",
    ".app.server.": "server",
    ".app.client.": "client",
}


def write_model(folder: Path, layers: int, shrink: int = 1) -> None:
    sizes = {"hidden_size": WIDTH // shrink, "intermediate_size": INNER // shrink, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=layers, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    inner = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="2").save_pretrained(folder)


def peaks(model: Path, case: str) -> dict[str, int]:
    """The largest of each role's processes, and "all": the largest sum at one moment."""
    with tempfile.TemporaryDirectory() as name:
        job, out, texts = (Path(name, part) for part in ("job", "run", "texts.csv"))
        rows = (f"{' '.join(map(str, range(10 + n, 22 + n)))},{'train' if n < 8 else 'test'}" for n in range(12))
        texts.write_text("\n".join(["text,split", *rows]))
        copy_job(
            open_job("digits_ddp", COMMON | CASES[case] | {"model.name": f"hf:{model}", "data.path": str(texts)}), job
        )
        command = [sys.executable, "-m", "sitefold", "run", str(job), "--on=poc", f"--out={out}"]
        run, found = psutil.Popen(command, stdout=subprocess.DEVNULL), Counter[str]()
        while run.poll() is None:
            now = Counter[str]()
            with suppress(psutil.Error):
                for process in [run, *run.children(recursive=True)]:
                    with suppress(psutil.Error):
                        words, private = " ".join(process.cmdline()), process.memory_full_info().uss
                        role = next((role for mark, role in ROLES.items() if mark in words), "other")
                        now[role] = max(now[role], private) if role == "rank" else now[role] + private
                        now["all"] += private
            found |= now
            time.sleep(0.2)
        if run.returncode or json.loads((out / "result.json").read_text())["status"] != "completed":
            raise SystemExit("The run failed.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        write_model(tiny := Path(scratch, "tiny"), layers=1, shrink=32)
        idle = {case: peaks(tiny, case) for case in arguments.cases}
        for case, found in idle.items():
            print(f"{case}, tiny model: " + ", ".join(f"{role} {size / 1e6:.0f} MB" for role, size in found.items()))
        for megabytes in arguments.megabytes:
            write_model(model := Path(scratch, "large"), -(-megabytes * 10**6 // LAYER_BYTES))
            size = (model / "model.safetensors").stat().st_size
            for case in arguments.cases:
                above = {role: peak - idle[case][role] for role, peak in peaks(model, case).items()}
                figures = ", ".join(f"{role} {peak / 1e6:+.0f} MB" for role, peak in above.items())
                print(f"{case}, {size / 1e6:.0f} MB: {figures}", flush=True)


if __name__ == "__main__":
    main()
