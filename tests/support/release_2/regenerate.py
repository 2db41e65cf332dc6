"""Write `stored/` with the release's own code: python tests/support/release_2/regenerate.py"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

RELEASE = "626efdd"
ROOT = Path(__file__).resolve().parents[3]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch).resolve()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=release, check=True)
        path = os.pathsep.join(map(str, [release / "custom", release / "tests", ROOT / "tests"]))
        env = os.environ | {"PYTHONPATH": path, "SITEFOLD_CACHE": str(release / "cache")}
        subprocess.run([sys.executable, "-P", __file__, release], env=env, check=True)


def record(release):
    """In a process that imports the release."""
    import sitefold
    from in_memory import federate
    from release_1.regenerate import hide_folder, stop_in_round_3
    from release_2 import AS_WRITTEN, JOBS, PREDICTED, STORED, write_project
    from sitefold.cli.arguments import build_parser
    from sitefold.cli.models import predict

    assert Path(sitefold.__file__).is_relative_to(release)
    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(release / "app", STORED / "app")
    write_base(STORED / "base")
    os.chdir(project := write_project(release / "project", STORED / "app"))
    shutil.copytree(STORED / "base", "base")
    for name in JOBS:
        federate(project / f"runs/{name}-finished", AS_WRITTEN, name)
        with suppress(KeyboardInterrupt):
            federate(project / f"runs/{name}", AS_WRITTEN, name, tamper=stop_in_round_3)
    for name, file in PREDICTED.items():
        predict(build_parser().parse_args(["predict", f"runs/{name}-finished", file, "--out", f"{name}.csv"]))
        lines = Path(f"{name}.csv").read_text().splitlines(keepends=True)
        (STORED / f"predicted-{name}.csv").write_text("".join(lines[:13]))
    unused = ["report.html", "tensorboard", ".*", "__pycache__", "curves.json"]
    for run in (project / "runs").iterdir():
        finished = ["checkpoints", "sites", "logs"] if run.name.endswith("-finished") else []
        shutil.copytree(run, STORED / "runs" / run.name, ignore=shutil.ignore_patterns(*unused, *finished))
    for file in (STORED / "runs").rglob("*.*"):
        hide_folder(file, str(project))
        assert str(release).encode() not in file.read_bytes(), file


def write_base(folder):
    """A tiny language model that takes 32 tokens, whose tokenizer puts a space before a text of its own."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    pieces = ["</s>", "<unk>", *"▁0123456789deinosv"]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(pieces), max_position_embeddings=32, bos_token_id=None, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    record(Path(sys.argv[1])) if sys.argv[1:] else main()
