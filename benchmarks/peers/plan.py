"""What a peer is to do, as plain JSON, so that reading it costs a peer none of Sitefold's imports."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]  # the job's, whole
    out: str  # a scratch folder
    cores: int  # for each rank that is running
    our_loader: bool

    @classmethod
    def read(cls, file: str | Path) -> Self:
        return cls(**json.loads(Path(file).read_text()))

    def write(self) -> Path:
        file = Path(self.out, "plan.json")
        file.write_text(json.dumps(asdict(self)))
        return file

    @property
    def train(self) -> dict[str, Any]:
        return self.settings["train"]

    @property
    def sites(self) -> int:
        return self.settings["federation"]["sites"]

    @property
    def rounds(self) -> int:
        return self.settings["federation"]["rounds"]

    @property
    def inputs(self) -> Path:
        return Path(self.out, "inputs")

    @property
    def first_weights(self) -> Path:
        return self.inputs / "start.pt"

    @property
    def workers(self) -> int:
        """Per-image loading costs more than the arithmetic, so it gets any spare cores."""
        if self.our_loader:
            return 0
        return min(self.cores - 1 if self.train["device"] == "cuda" else self.cores // 2, 16)

    @property
    def threads(self) -> int:
        return self.cores - self.workers

    def lr(self, step: int, steps_a_round: int) -> float:
        peak, warmup = self.train["lr"], self.train["warmup_steps"]
        if step < warmup:
            return peak * (step + 1) / warmup
        if self.train["schedule"] == "constant":
            return peak
        return peak * (1 + math.cos(math.pi * (step - warmup) / (self.rounds * steps_a_round - warmup))) / 2
