"""Hugging Face's Trainer and Lightning's, against the same training done by hand."""

import csv
import runpy

import pytest
import torch
import transformers
from torch import nn

from commands import ROOT, assert_same_bits, metrics, result, sitefold, weights
from job_folders import write_job
from script_support import run_script
from sitefold.errors import InputError

pytestmark = pytest.mark.xdist_group("hf")


def example(name):
    return ROOT / "jobs" / name / "app/custom/train.py"


def edited(folder, name, changes, settings=None):
    code = example(name).read_text()
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)
    return write_job(folder / "job", settings, name, {"train.py": code})


# Whole batches and no dropout, so that the order of samples and the ranks change nothing.
WHOLE_BATCHES = {
    "script_hf": {
        "num_train_epochs=2": "num_train_epochs=6, adam_epsilon=1e-4",
        "size=16": 'size=48 // int(os.environ.get("WORLD_SIZE", 1))',
        "sentences(800": "sentences(48",
        "sentences(128": "sentences(123",  # which leaves two ranks' last batch to be filled
        "vocab_size=20": "hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, vocab_size=20",
        '"auto", "zero': '"auto", "gradient_clipping": "auto", "zero',
    },
    "script_lightning": {
        "Dropout(0.1)": "Dropout(0)",
        "max_epochs=8": "max_epochs=6",
        "rings(128": "rings(127",  # which two ranks cannot share evenly
        "own), 32,": "own), 512,",
        "lr=0.03": "lr=0.03, eps=1e-4",
    },
}


def site_by_hand(name, site):
    script, own = runpy.run_path(str(example(name))), sum(site.encode())
    if name == "script_lightning":
        model = script["Classifier"]().eval()
        optimizer = torch.optim.Adam(model.parameters(), 0.03, eps=1e-4)
        data = [script["rings"](*which).tensors for which in ((512, own), (127, own + 1000))]
        losses = [lambda x=x, y=y: nn.functional.cross_entropy(model.network(x), y) for x, y in data]
        return model, optimizer, losses, lambda step: 0.03 * 0.8**step, None
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, max_position_embeddings=8, **sizes)
    ).eval()
    data = [torch.utils.data.default_collate(script["sentences"](*which)) for which in ((48, own), (123, own + 1000))]
    losses = [lambda batch=batch: model(batch["input_ids"], labels=batch["label"]).loss for batch in data]
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-4)
    return model, optimizer, losses, lambda step: 5e-3 * min(step / 2, (6 - step) / 4), 1.0


def assert_as_by_hand(name, run, mu=0.0):
    """Three rounds of two steps, with each site's optimizer and schedule going on."""
    sites, shared = [site_by_hand(name, site) for site in result(run)["sites"]], weights(run, "checkpoints/start")
    for first in (0, 2, 4):
        for model, optimizer, (loss, _), lr, clip in sites:
            model.load_state_dict(shared)
            for step in (first, first + 1):
                optimizer.zero_grad()
                loss().backward()
                nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
                for key, parameter in model.named_parameters():
                    parameter.grad += mu * (parameter.detach() - shared[key])
                optimizer.param_groups[0]["lr"] = lr(step)
                optimizer.step()
        shared = {key: sum(site[0].state_dict()[key] for site in sites) / len(sites) for key in shared}
    torch.testing.assert_close(weights(run), shared, rtol=0, atol=1e-5)
    for (model, _, (_, test_loss), *_), facts in zip(sites, result(run)["sites"].values(), strict=True):
        model.load_state_dict(shared)
        assert facts["score"]["loss"] == pytest.approx(test_loss().item(), abs=1e-5)
        assert facts["score"]["samples"] == (123 if name == "script_hf" else 127)


@pytest.mark.parametrize("name", WHOLE_BATCHES)
def test_a_trainer_with_fedprox_equals_the_loop_by_hand(tmp_path, name):
    job = edited(tmp_path, name, WHOLE_BATCHES[name], {"federation.strategy": "fedprox", "federation.mu": 0.5})
    assert_as_by_hand(name, run_script(job, tmp_path / "run", {"federation.rounds": 3}), mu=0.5)


# Lightning allows DeepSpeed only on a GPU, and nothing else in its strategy needs one.
LIGHTNING_ON_DEEPSPEED = {
    "def main": """
class OnTheCpu(lightning.pytorch.strategies.DeepSpeedStrategy):
    def setup_environment(self):
        lightning.pytorch.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    @property
    def root_device(self):
        return torch.device("cpu", 0)

def main""",
    "devices=ranks": "devices=ranks, strategy=OnTheCpu(stage=2, reduce_bucket_size=1000, process_group_backend='gloo')",
}


@pytest.mark.parametrize(
    ("name", "deepspeed"),
    [pytest.param(name, False, marks=pytest.mark.lengthy) for name in WHOLE_BATCHES]
    + [pytest.param(name, True, marks=pytest.mark.lengthy) for name in WHOLE_BATCHES],
)
def test_real_sites_of_two_ranks_equal_the_loop_by_hand(tmp_path, name, deepspeed):
    changes, settings = WHOLE_BATCHES[name], {"federation.rounds": 3, "train.ranks": 2, "sites.site-2.train.ranks": 1}
    if deepspeed:
        no_compiler = 'import deepspeed\ndeepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False\nimport torch\n'
        changes = changes | {"import torch\n": no_compiler} | (LIGHTNING_ON_DEEPSPEED if "lightning" in name else {})
        settings |= {"train.args": ["--zero", "3"]}
    sitefold("run", edited(tmp_path, name, changes, settings), "--out", "run", cwd=tmp_path)
    assert result(tmp_path / "run")["sites"]["site-1"]["engine"] == ("deepspeed" if deepspeed else "ddp")
    assert_as_by_hand(name, tmp_path / "run")
    weighed = [facts["train_samples"] for facts in result(tmp_path / "run")["sites"].values()]
    assert weighed == [48 if name == "script_hf" else 512] * 2


SMALLER = {
    "script_hf": {
        "sentences(800": "sentences(150",
        "warmup_steps=2": "gradient_accumulation_steps=2",
        "    trainer.train()": "    trainer.train()\n    trainer.state.save_to_json('state.json')",
    },
    "script_lightning": {"rings(512": "rings(128"},
}


@pytest.mark.parametrize("name", SMALLER)
def test_a_restarted_trainer_ends_with_the_same_bits(tmp_path, name):
    job = edited(tmp_path, name, SMALLER[name])
    whole = run_script(job, tmp_path / "whole")
    if name == "script_hf":
        logged = transformers.TrainerState.load_from_json(tmp_path / "state.json").log_history
        assert [line["step"] for line in logged if "learning_rate" in line] == [5, 10]
    assert_same_bits(run_script(job, tmp_path / "broken", restarts=True), whole)
    if name == "script_lightning":
        rows = [
            row
            for file in tmp_path.rglob("metrics.csv")
            for row in csv.DictReader(file.open())
            if row.get("train_loss")
        ]
        assert {(int(row["epoch"]), int(row["step"])) for row in rows} == {(epoch, 4 * epoch + 3) for epoch in range(8)}


@pytest.mark.parametrize("name", [pytest.param("script_hf", marks=pytest.mark.lengthy), "script_lightning"])
def test_patience_stops_a_trainer_and_more_rounds_than_it_plans_are_refused(tmp_path, name):
    job = edited(
        tmp_path,
        name,
        SMALLER[name] | {"federate(trainer": "federate(trainer, validation=lambda _: {'samples': 1, 'loss': 1}"},
    )
    assert result(run_script(job, tmp_path / "short", {"federation.patience": 1}))["rounds_completed"] == 3
    with pytest.raises(InputError, match="cannot be spread over"):
        run_script(job, tmp_path / "many", {"federation.rounds": 11})
    with pytest.raises(InputError, match="has taken all its steps"):
        run_script(job, run_script(job, tmp_path / "run", {"federation.rounds": 1}), {"federation.rounds": 2})


@pytest.mark.parametrize(
    ("name", "data"), [pytest.param("script_hf", "sentences", marks=pytest.mark.lengthy), ("script_lightning", "rings")]
)
def test_a_trainer_scores_a_dataset_for_validation_as_it_does_its_own(tmp_path, name, data):
    def last_line(out, changes, settings):
        job = edited(tmp_path / out, name, SMALLER[name] | changes, {"federation.rounds": 2})
        return metrics(run_script(job, tmp_path / out / "run", settings))[-1]

    choosing = {"federate(trainer": f"federate(trainer, validation={data}(40, 7)"}
    both = last_line("both", choosing, {"model.best_by": "accuracy"})
    swapped = last_line("swapped", {f"{data}(128, own + 1000)": f"{data}(40, 7)"}, {})
    assert both["validation"] == swapped["global"]
    assert (both["validation"]["samples"], both["global"]["samples"]) == (40, 128)


SAMPLER = "torch.utils.data.SubsetRandomSampler(range(70))"
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rings(100, 0))

    def __len__(self):
        return 100

def main"""


@pytest.mark.parametrize(
    ("name", "changes", "samples"),
    [
        ("script_lightning", {"shuffle=True": f"sampler={SAMPLER}"}, 70),
        ("script_lightning", {"32, shuffle=True": "batch_sampler=[[1, 2, 3], [4, 5]]"}, 5),
        ("script_lightning", {"shuffle=True": "sampler=torch.utils.data.RandomSampler(range(128), True, 200)"}, 128),
        ("script_lightning", {"max_epochs=1": "max_epochs=1, limit_train_batches=0.5"}, 64),
        ("script_lightning", {"def main": STREAM, "rings(128, own), 32, shuffle=True": "Stream(), 32"}, 100),
        ("script_hf", {}, 150),
        (
            "script_hf",
            {"    sitefold.fed": f"    trainer._get_train_sampler = lambda *_: {SAMPLER}\n    sitefold.fed"},
            70,
        ),
        ("script_hf", {"num_train_epochs=2": "max_steps=2"}, 2 * 2 * 16),
    ],
)
def test_a_sites_weight_is_the_samples_that_it_draws(tmp_path, name, changes, samples):
    shorter = {"max_epochs=8": "max_epochs=1"} if name == "script_lightning" else {}
    job = edited(tmp_path, name, SMALLER[name] | shorter | changes, {"federation.rounds": 1})
    assert result(run_script(job, tmp_path / "run"))["sites"]["local"]["train_samples"] == samples


def test_a_peft_models_base_stays_at_home(tmp_path):
    adapted = "    import peft\n    model = peft.get_peft_model(model, peft.LoraConfig(task_type='SEQ_CLS'))\n    own ="
    job = edited(tmp_path, "script_hf", SMALLER["script_hf"] | {"    own =": adapted}, {"federation.rounds": 1})
    assert all("lora_" in key or "classifier" in key for key in weights(run_script(job, tmp_path / "run")))


def test_fit_in_a_loop_is_no_success(tmp_path):
    loop = "model = Classifier()\n    session = sitefold.Session(model)\n    for _ in session.rounds():"
    changes = {
        "sitefold.federate(trainer)": loop,
        "    trainer.fit(Classifier()": "        trainer.fit(model",
        "32))\n": "32))\n        session.send(1)\n",
    }
    with pytest.raises(InputError, match=r"sitefold\.federate\(trainer\)"):
        run_script(
            edited(tmp_path, "script_lightning", changes | {"max_epochs=8": "max_epochs=1"}),
            tmp_path / "run",
            {"train.keep_optimizer": False},
        )


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (
            "script_hf",
            {"    sitefold.fed": "    trainer.args.load_best_model_at_end = True\n    sitefold.fed"},
            "own checkpoint",
        ),
        (
            "script_lightning",
            {"max_epochs=8": "max_epochs=8, callbacks=[lightning.pytorch.callbacks.WeightAveraging()]"},
            "score other weights",
        ),
    ],
)
def test_what_would_put_other_weights_in_is_refused(tmp_path, name, change, words):
    with pytest.raises(InputError, match=words):
        run_script(edited(tmp_path, name, change), tmp_path / "run")


def test_lightnings_progress_bar_can_be_found_while_it_scores(tmp_path):
    """Rich's thread looks for it at any moment, and dies if it is gone."""
    hook = "    def on_validation_start(self):\n        assert self.trainer.progress_bar_callback\n\n"
    changes = {"    def validation_step": f"{hook}    def validation_step", "max_epochs=8": "max_epochs=1"}
    run = run_script(edited(tmp_path, "script_lightning", changes, {"federation.rounds": 1}), tmp_path / "run")
    assert result(run)["final"]["samples"] == 128


@pytest.mark.lengthy
def test_lightning_takes_its_ranks_from_the_site_inside_a_slurm_job(tmp_path):
    slurm = {"SLURM_JOB_NAME": "study", "SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NODEID": "0"}
    slurm |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    settings = {"federation.rounds": 1, "train.ranks": 2}
    job = edited(tmp_path, "script_lightning", {"max_epochs=8": "max_epochs=1"}, settings)
    sitefold("train", job, "--out", "run", cwd=tmp_path, env=slurm)
    assert result(tmp_path / "run")["sites"]["local"]["ranks"] == 2
