"""A round's updates at the server. Each is read twice: to be checked as it arrives, and to be combined."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from sitefold.algorithms.base import Strategy
from sitefold.algorithms.loading import load_algorithm
from sitefold.errors import BadUpdate
from sitefold.messages import EXTRA
from sitefold.server.exchange import Answer, Exchange
from sitefold.server.model import GlobalModel
from sitefold.settings.schema import FederationSettings
from sitefold.updates.chain import UP, Chain
from sitefold.updates.lazy import LazyTensors
from sitefold.updates.validate import CheckedUpdate, check_size, check_tensors


class Inbox:
    def __init__(self, exchange: Exchange, models: Mapping[str, GlobalModel], federation: FederationSettings) -> None:
        """`models` are what the sites that train were sent."""
        self._models, self._federation = dict(models), federation
        self._algorithm = load_algorithm(federation.strategy)
        self.updates: dict[str, CheckedUpdate] = {}
        exchange.check = self._check

    def _check(self, site: str, answer: Answer) -> None:
        if not (model := self._models.get(site)):
            return
        if not 0 < answer.reply.samples < 2**53:
            raise BadUpdate(f"its weight, {answer.reply.samples} samples, is not a positive count")
        expected = model.parameters if self._algorithm.sends_extras else {}
        check_size(answer.size, [*model.weights.values(), *expected.values()])
        delta = self._chain(model).decode(_select(answer.tensors, extras=False), model.weights)
        norms = check_tensors(delta, model.weights)
        check_tensors(extra := _select(answer.tensors, extras=True), expected)
        self.updates[site] = CheckedUpdate(site, answer.reply.samples, delta, extra, norms)

    def combine(self, strategy: Strategy, sites: Sequence[str]) -> GlobalModel:
        """The next model from the updates of these sites, which all had the same one. Their order fixes the sum's."""
        model = [self._models.pop(site) for site in sites if site in self._models][0]  # noqa: RUF015
        updates = [self.updates.pop(site) for site in sites if site in self.updates]
        for update in self._chain(model).review(updates, model.weights):
            strategy.add(update)
        return model.advanced(strategy.finish(model.weights), self._federation.strategy)

    def _chain(self, model: GlobalModel) -> Chain:
        return Chain(UP, self._federation, model.layout.parameters)


def _select(tensors: Mapping[str, Tensor], extras: bool) -> LazyTensors:
    """The weights, or the extras, among a reply's tensors, without reading any."""
    names = {key.removeprefix(EXTRA): key for key in tensors if key.startswith(EXTRA) == extras}
    return LazyTensors(names, lambda key: tensors[names[key]])
