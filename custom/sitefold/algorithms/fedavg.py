"""Federated averaging, plain and with a proximal term."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sitefold.algorithms import Algorithm

if TYPE_CHECKING:
    from sitefold.tensors import Weights


class FedAvg(Algorithm):
    """Adds the weighted mean of the updates (McMahan et al., 2017)."""

    works_on_a_sum = works_with_scripts = True
    keeps = ""


class FedProx(FedAvg):
    """Also adds the gradient of `mu / 2 * |w - global|^2` to each step at a site (Li et al., 2020)."""

    keys = ("weighting", "mu")
    has_proximal_term = True

    def correction(self, sent: Weights, kept: Weights) -> tuple[float, Weights]:
        return self.settings.federation.mu, {}
