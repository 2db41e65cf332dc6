import json
import subprocess
import sys

import pytest

from commands import events
from in_memory import federate
from sitefold.config.deepspeed_file import DeepSpeedFile, check_batch_sizes, file_notes, merge_deepspeed_file
from sitefold.config.schema import Settings
from sitefold.errors import InputError

TOTAL, MICRO, PARTS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ds_config.json"


@pytest.fixture
def merge(path):
    def run(content, train=None, deepspeed=None):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        given = {"train": train or {}, "deepspeed": {"config": str(path)} | (deepspeed or {})}
        merged = merge_deepspeed_file(Settings.model_validate(given))
        dumped = merged.model_dump(exclude_unset=True)
        assert merge_deepspeed_file(Settings.model_validate(dumped)).model_dump(exclude_unset=True) == dumped
        return merged

    return run


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("content", "given", "taken"),
    [
        ({}, {"lr": 0.5}, {}),
        (
            optimizer("Adam", lr=0.002, betas=[0.8, 0.999], eps=1e-7, weight_decay=3e-7),
            {},
            {"optimizer": "adamw", "lr": 0.002, "betas": [0.8, 0.999], "eps": 1e-7, "weight_decay": 3e-7},
        ),
        (optimizer("Adam", adam_w_mode=False), {"weight_decay": 0.1}, {"optimizer": "adam", "lr": 0.001}),
        (optimizer("Adam", bias_correction=True), {"optimizer": "adamw", "lr": 0.1}, {}),
        (optimizer("AdamW", lr="auto", betas="auto"), {}, {"optimizer": "adamw"}),
        (optimizer("SGD", lr=1), {}, {"optimizer": "sgd", "lr": 1.0, "momentum": 0.0}),
        (optimizer("SGD", lr=0.1, momentum=0), {"lr": 0.1}, {"optimizer": "sgd", "momentum": 0.0}),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": False}}, {}, {"precision": "fp16"}),
        ({"bfloat16": {"enabled": True}}, {}, {"precision": "bf16"}),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}}, {"precision": "bf16"}, {}),
        ({"gradient_clipping": 1}, {}, {"clip": 1.0}),
        ({"gradient_clipping": 0, "amp": {"enabled": False}, "_comment": "mine"}, {}, {}),
        ({TOTAL: 32.0, PARTS: 2}, {}, {"batch_size": 32, "accumulation": 2}),
        ({MICRO: 8, PARTS: 2}, {}, {"rank_batch_size": 16, "accumulation": 2}),
        ({MICRO: 8, PARTS: "auto"}, {"accumulation": 4}, {"rank_batch_size": 32}),
        ({TOTAL: 64, MICRO: 8}, {"ranks": 2}, {"batch_size": 64, "accumulation": 4}),
        ({TOTAL: 64}, {"rank_batch_size": 32, "ranks": 2}, {}),
        ({MICRO: 32}, {"batch_size": 64}, {}),
        (scheduler("WarmupLR"), {}, {"warmup_steps": 1000}),
        (scheduler("WarmupLR", warmup_max_lr=0.3, warmup_num_steps=5), {}, {"lr": 0.3, "warmup_steps": 5}),
        (scheduler("WarmupDecayLR", warmup_max_lr="auto", warmup_num_steps="auto"), {"lr": 0.2}, {}),
    ],
)
def test_the_file_sets_what_it_names_and_nothing_else(merge, content, given, taken):
    assert merge(content, given).train.model_dump(exclude_unset=True) == given | taken


@pytest.mark.parametrize("offload", [{"offload_optimizer": {"device": "cpu"}}, {"cpu_offload": True}])
def test_stage_and_offload(merge, offload):
    deepspeed = merge({"zero_optimization": {"stage": 2} | offload}).deepspeed
    assert (deepspeed.zero_stage, deepspeed.offload_optimizer) == (2, True)


@pytest.mark.parametrize(
    ("content", "given", "words"),
    [
        (optimizer("SGD", lr=0.1), {"train": {"lr": 0.2}}, ["optimizer.params.lr = 0.1", "train.lr = 0.2"]),
        (optimizer("Adam"), {"train": {"optimizer": "sgd"}}, ['optimizer.type = "Adam"', 'train.optimizer = "sgd"']),
        (optimizer("Adam", weight_decay=0.1), {"train": {"optimizer": "adam"}}, ["adam_w_mode", "train.optimizer"]),
        ({"bf16": {"enabled": True}}, {"train": {"precision": "fp32"}}, ["bf16.enabled = true", '= "fp32"']),
        ({"fp16": {"enabled": False}}, {"train": {"precision": "fp16"}}, ["fp16.enabled = false", "train.precision"]),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, {}, ["fp16.enabled = true", "bf16.enabled = true"]),
        ({"gradient_clipping": 0}, {"train": {"clip": 1.0}}, ["gradient_clipping = 0", "train.clip = 1.0"]),
        ({"zero_optimization": {"stage": 0}}, {"deepspeed": {"zero_stage": 1}}, ["stage = 0", "zero_stage = 1"]),
        (
            {"zero_optimization": {"offload_optimizer": {"device": "none"}}},
            {"deepspeed": {"offload_optimizer": True}},
            ['device = "none"', "deepspeed.offload_optimizer = true"],
        ),
        (scheduler("WarmupLR"), {"train": {"schedule": "cosine"}}, ['type = "WarmupLR"', "train.schedule"]),
        (scheduler("WarmupLR", warmup_max_lr=0.1), {"train": {"lr": 0.2}}, ["warmup_max_lr = 0.1", "train.lr = 0.2"]),
        ({TOTAL: 16}, {"train": {"batch_size": 64}}, [f"{TOTAL} = 16", "train.batch_size = 64"]),
        ({TOTAL: 16}, {"train": {"rank_batch_size": 5}}, [f"{TOTAL} = 16", "train.rank_batch_size = 5"]),
        ({MICRO: 8}, {"train": {"batch_size": 64, "ranks": 2}}, [f"{MICRO} = 8", "train.batch_size = 64"]),
        ({MICRO: 8, PARTS: 2}, {"train": {"rank_batch_size": 8}}, [f"{MICRO} = 8", "2 parts", "rank_batch_size = 8"]),
        ({TOTAL: 64, MICRO: 8, PARTS: 1}, {"train": {"ranks": 2}}, [f"{MICRO} = 8", f"{TOTAL} = 64", "2 rank"]),
    ],
)
def test_a_conflict_names_both_sides_and_the_file(merge, path, content, given, words):
    with pytest.raises(InputError) as error:
        merge(content, **given)
    assert [word for word in [*words, str(path)] if word not in str(error.value)] == []


def test_automatic_ranks_are_checked_once_they_are_known(merge):
    settings = merge({TOTAL: 64, MICRO: 16})
    check_batch_sizes(settings, 4)
    with pytest.raises(InputError, match="on 2 rank"):
        check_batch_sizes(settings, 2)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (scheduler("OneCycle"), "WarmupLR, WarmupDecayLR, WarmupCosineLR"),
        (scheduler("WarmupLR", total_num_steps=9), "total_num_steps"),
        (scheduler("WarmupLR", warmup_type="cubic"), "warmup_type"),
        (scheduler("WarmupLR", warmup_num_steps=-1), "warmup_num_steps"),
        ({"compile": {"deepcompile": True}}, "does not run. Remove it"),
        (optimizer("Lamb"), "SGD, Adam and AdamW"),
        (optimizer("SGD", nesterov=True), "nesterov"),
        (optimizer("Adam", momentum=0.9), "momentum"),
        (optimizer("Adam", lr="1e-3"), 'lr = "1e-3"'),
        (optimizer("Adam", betas=[0.9, 2]), "betas"),
        ({"optimizer": "Adam"}, "an object"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"torch_autocast": {"enabled": True}}, "bf16.enabled"),
        ({"fp16": {"enabled": "true"}}, "without quotes"),
        ({"bf16": {"bf16_master_weights_and_grads": True}}, "fp32 master"),
        ({"zero_optimization": {"stage": 4}}, "stage = 4"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "nvme"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "no optimizer.type"),
        ({"gradient_clipping": float("nan")}, "finite"),
        ({TOTAL: 0}, "whole number"),
        (b'{\r\n "a": 1,\r\n}', "line 3"),
        (b'{"fp16": {}, "fp16": {}}', "twice"),
        (b"[]", "one JSON object"),
        ("{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_cannot_be_honoured_is_refused(merge, path, content, words):
    with pytest.raises(InputError, match=words) as error:
        merge(content)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        ({"gradient_cliping": 1}, 'Did you mean "gradient_clipping"?'),
        ({"comment": "mine"}, "and so does Sitefold."),
        ({"compiler": {"a": 1}}, 'Did you mean "compile"?'),
        ({"distributed_type": "DEEPSPEED"}, "and so does Sitefold."),
        ({"optimizer": {"type": "Adam", "lr": 0.1}}, '"optimizer.lr", which DeepSpeed ignores, and so does Sitefold.'),
        ({"zero_optimization": {"zero_hpz_partition_size": 8}}, "which Sitefold does not use."),
    ],
)
def test_a_key_that_does_nothing_is_a_note(merge, content, ending):
    (note,) = file_notes(merge(content))
    assert note.endswith(ending)


def test_an_automatic_scheduler_spans_the_rounds(tmp_path, path):
    automatic = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    path.write_text(json.dumps(scheduler("WarmupDecayLR", **automatic) | {"mine": 1}))
    settings = {"deepspeed.config": str(path), "train.lr": 0.1, "train.warmup_steps": 2, "federation.sites": 1}
    rates = []
    run = federate(tmp_path / "run", settings, log=lambda step: rates.append(step.lr))
    assert rates == pytest.approx([0.1, 0.06, 0.02])  # of steps 4, 8 and 12
    assert any('"mine"' in event["text"] for event in events(run, "note"))


def test_a_missing_file(path):
    with pytest.raises(InputError, match="Cannot read"):
        merge_deepspeed_file(Settings.model_validate({"deepspeed": {"config": str(path)}}))


def test_a_file_saved_on_windows(merge):
    assert merge(b'\xef\xbb\xbf{\r\n  "train_batch_size": 16\r\n}\r\n').train.batch_size == 16


def test_other_keys_pass_through_without_auto_values(merge, path):
    zero = {"overlap_comm": True, "reduce_bucket_size": "auto", "allgather_bucket_size": 5e7, "cpu_offload": False}
    merge({TOTAL: 16, "steps_per_print": 10, "zero_optimization": zero})
    expected = {"steps_per_print": 10, "zero_optimization": {"overlap_comm": True, "allgather_bucket_size": 50_000_000}}
    assert DeepSpeedFile(str(path)).passed_through() == expected


def test_reading_imports_no_torch():
    code = "import sys, sitefold.config.deepspeed_file; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
