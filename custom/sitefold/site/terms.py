"""What a site's data and model were set up with, and later instructions must go on saying."""

from sitefold.errors import Foul
from sitefold.messages import Instruction


class Terms:
    """Else a server could set one site up apart from its peers, and later have it sign what they were all told."""

    def __init__(self, site: str) -> None:
        self._site, self._first = site, dict[str, object]()

    def check(self, instruction: Instruction) -> None:
        sites, place, labels = instruction.sites, instruction.site_index, instruction.labels
        if len(sites) != instruction.site_count or place < 0 or sites[place : place + 1] != [self._site]:
            raise Foul("The place that the server gives this site does not fit its list of the sites.")
        told: dict[str, object] = {"sites": sites, "run": instruction.lineage}
        if labels or instruction.flare_task not in ("secure_sum", "base_files"):
            told["preprocessing"] = (labels or instruction).preprocessing
        if labels:
            told["classes and features"] = labels
        for name, value in told.items():
            if self._first.setdefault(name, value) != value:
                raise Foul(f"The server has changed the {name} since this site was set up.")
