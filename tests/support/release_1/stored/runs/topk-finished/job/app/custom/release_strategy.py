import torch

import sitefold


class Counting(sitefold.Strategy):
    """FedAvg whose step depends on the round, so that a lost state shows in the weights."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.updates, self.rounds = [], 0

    def rate(self):
        return 1 / self.rounds

    def add(self, update):
        assert isinstance(update, sitefold.Update) and update.site.startswith("site-")
        self.updates.append(update)

    def finish(self, weights):
        updates, self.updates = self.updates, []
        self.rounds += 1
        scale = self.rate() / sum(update.samples for update in updates)
        steps = {key: sum(update.samples * update.delta[key] for update in updates) for key in self.parameters}
        return weights | {key: weights[key] + scale * step for key, step in steps.items()}

    def state_dict(self):
        return {"rounds": torch.tensor(self.rounds)}

    def load_state_dict(self, state):
        self.rounds = int(state["rounds"])


class Souring(Counting):
    """Steps backwards after the first round, so that the best model is an early one."""

    def rate(self):
        return 1.0 if self.rounds == 1 else -0.1 / self.rounds
