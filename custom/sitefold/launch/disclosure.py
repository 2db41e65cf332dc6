"""All that a job would send from one site, in plain words. docs/privacy.md has it in full."""

import os
from pathlib import Path

from sitefold.settings.privacy import threshold
from sitefold.settings.schema import PrivateFile, Settings
from sitefold.site.spec import LEDGER_FILE


def what_leaves(settings: Settings, private: PrivateFile, own_code: list[str]) -> list[str]:
    privacy, federation, share, data = settings.privacy, settings.federation, private.share, settings.data
    trained = "the adapters and a classifier's head" if settings.lora else "the model's weights"
    update = f"The change in {trained}{', less those of model.local' * bool(settings.model.local)}, in each round. "
    if privacy:
        unit = f"patient ({data.group})" if data.group else "record"
        update += f"It has noise: epsilon {privacy.epsilon:g} and delta {privacy.delta:g} for each training {unit}, "
        update += "over the whole run. "
    else:
        update += "It has no noise, and training samples can be partly rebuilt from it. "
    if federation.secure_aggregation:
        sites = len(private.require.peers or ()) + 1  # without them, the server says how many there are
        update += f"It is masked: the server sees only its sum with {threshold(federation, sites) - 1} "
        update += "or more other sites'."
    else:
        update += "The server sees it as it is."
    scored = f"{data.validation:.0%} of the training data" if data.validation else "the test data"
    lines = {
        update: True,
        "The change in SCAFFOLD's control variates, which follows from that.": federation.strategy == "scaffold",
        f"Exact scores on {scored}, twice a round, with no noise and no mask.": True,
        f"Counts by class, and histograms of the scores, on {scored}.": share.class_counts,
        "The exact numbers of training and test samples, the steps taken, the time that they took, and the kind of any "
        "error.": True,
        "The budget that it has spent, with the noise and the sample rate.": privacy,
        "The training loss, and the numbers of skipped files and cut texts.": not privacy,
        "The number of training samples in each class.": share.class_counts and not privacy,
        "The names of its classes.": not privacy and not data.classes and not settings.train.script,
        "The names of its table's columns, or the shape of a sample.": not settings.train.script,
        f"Each column's mean, deviation and categories, where {share.fewest_patients} patients stand behind them.": (
            data.name == "table" and share.statistics and not privacy
        ),
        f"For a regression, the targets' means and deviations, of {share.fewest_patients} patients or more.": (
            share.statistics and not privacy and not data.classes and not settings.train.script
        ),
        "Its engine, ranks and precision, but for what this file sets and does not share.": True,
        "A model trained on its data alone, which the other sites receive.": federation.compare_alone
        and share.own_model,
        "The script's first weights, if it is the first site.": settings.train.script,
        f"Anything that the job's own code chooses, for it runs with the site's rights: {', '.join(own_code)}.": (
            own_code
        ),
    }
    return [line for line, applies in lines.items() if applies]


def on_the_budget(private: PrivateFile, site_file: Path) -> str | None:
    """It looks where a deployed site keeps its ledger."""
    require, kit = private.require, site_file.resolve().parents[1]
    if not require.max_epsilon:
        return None
    from sitefold.privacy.ledger import total_spent

    file = Path(require.ledger or kit / os.environ.get("SITEFOLD_SITE_DIR", "sitefold") / LEDGER_FILE)
    spent = f"epsilon {total_spent(file, require):.3g} of {require.max_epsilon:g}, at delta {require.delta:g}"
    return f"Earlier runs have spent {spent}, by {file}."
