"""The machines that a scheduler has given a site, which take the place of `train.nodes` and `train.rendezvous`."""

from dataclasses import dataclass

from sitefold.errors import InputError
from sitefold.settings.schema import PrivateFile, Train


@dataclass(frozen=True)
class Allocation:
    count: int
    number: int  # this machine's, from 0
    rendezvous: str

    def added_to(self, private: PrivateFile | None, asked: Train) -> PrivateFile:
        if asked.nodes not in (1, self.count):
            raise InputError(
                f"train.nodes is {asked.nodes}, and Slurm has given {self.count} nodes. "
                "Leave train.nodes and train.rendezvous out: the allocation says both."
            )
        private = private or PrivateFile()
        train = private.train.model_copy(update={"nodes": self.count, "rendezvous": self.rendezvous})
        return private.model_copy(update={"train": train})
