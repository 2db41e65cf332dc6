"""The built-in tasks, as declarations that import no torch. The files beside this one compute with tensors."""

from sitefold.config.declarations import Refusals, Task, kind_of
from sitefold.config.schema import Settings
from sitefold.plugins import Target, is_own


class Classify(Task):
    """One class for each sample."""

    target, objective = Target.CLASS, "classify:ClassObjective"
    built_in_losses = ("cross_entropy", "nll", "own")
    usual_metric = "accuracy"
    works_with_privacy, private_figure = True, ("accuracy", 1)
    curvature, gradient_noise = 0.5, 0.7


class Regress(Task):
    """One number, or several, for each sample."""

    target, objective = Target.VALUES, "regress:ValuesObjective"
    built_in_losses = ("mse", "l1")
    works_with_privacy = True


class Multilabel(Task):
    """Any number of labels for each sample."""

    target, objective = Target.FLAGS, "classify:FlagsObjective"
    usual_metric = "auc"
    works_with_privacy, private_figure = True, ("loss", 2)
    curvature, gradient_noise = 0.25, 0.5


class Segment(Task):
    """A class for each pixel."""

    target, objective = Target.MASK, "segment:MaskObjective"
    built_in_losses = ("cross_entropy",)
    usual_metric = "dice"
    works_with_privacy, private_figure = True, ("dice", 1)


class Survival(Task):
    """The time to an event that not every patient has had, by Cox's proportional hazards."""

    target, objective = Target.EVENT, "regress:EventObjective"
    usual_metric = "c_index"
    couples_samples = True
    curvature = 1.0
    samples_per_term = 5  # Cox's loss is a mean over events, which no site tells: say one patient in five

    def refusals(self, settings: Settings) -> Refusals:
        return {
            "[privacy] cannot train for survival: Cox's loss ties each patient's gradient to the others'. Classify "
            "the event at a fixed time instead": settings.privacy
        }


class Generate(Task):
    """Causal language modelling: each next token of a text."""

    target, objective = Target.TOKENS, "classify:TokensObjective"
    built_in_losses = ("cross_entropy",)
    usual_metric = "perplexity"
    works_with_privacy, private_figure = True, ("loss", 12)
    fine_tunes = True

    def refusals(self, settings: Settings) -> Refusals:
        has_tokens = kind_of(settings.data.name).has_texts or is_own(settings.data.name) or settings.train.script
        return {'model.task = "generate" needs data.name = "text", or a data set of your own': not has_tokens}
