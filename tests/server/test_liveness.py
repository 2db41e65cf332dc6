"""When the server stops waiting for a site, on a clock that the test sets."""

from types import SimpleNamespace

from sitefold.config.schema import FederationSettings
from sitefold.protocol.messages import Evaluate, Hello, RunInfo
from sitefold.server.federation import Exchange
from sitefold.server.liveness import Liveness


class Scene:
    def __init__(self, take_turns=False, **limits):
        self.now = 0.0
        self.liveness = Liveness(FederationSettings(site_timeout=60.0, **limits), take_turns, lambda: self.now)

    def send(self, phase=Evaluate, needed=1, fetching="ab"):
        instructions = {site: phase(run=RunInfo(id="r", site_index=0, site_count=2)) for site in "ab"}
        journal = SimpleNamespace(emit=lambda *_, **__: None)
        self.exchange = Exchange(journal, instructions, {}, set("ab"), needed, started=self.now)
        self.liveness.new_exchange()
        for site in fetching:
            self.liveness.fetched(site)
        return self

    def answer(self, site):
        self.liveness.answered(site)
        self.exchange.deliver(site, {"round": 0}, {})
        return self

    def wait(self, seconds, alive=""):
        for _ in range(seconds):
            self.now += 1
            for site in alive:
                self.liveness.heard(site)
            self.liveness.give_up_on_late_sites(self.exchange)
        return self.exchange.faults


def test_a_slow_site_is_waited_for_and_a_silent_one_is_not():
    scene = Scene().send()
    assert scene.wait(60, alive="a") == {}
    assert list(scene.wait(5000, alive="a")) == ["b"]
    assert "nothing was heard from it for 60 s" in scene.exchange.faults["b"]


def test_a_round_ends_at_its_deadline_whoever_is_alive():
    scene = Scene(round_timeout=100.0).send(fetching="a")
    assert scene.wait(99, alive="ab") == {}
    assert scene.wait(1, alive="ab") == {"a": "it passed round_timeout", "b": "it did not come in time"}


def test_start_up_has_the_rounds_deadline_only_once_enough_sites_are_ready():
    scene = Scene(round_timeout=10.0, start_timeout=500.0).send(Hello)
    assert scene.wait(300, alive="ab") == {}
    assert scene.answer("a").wait(10, alive="ab") == {}
    assert scene.wait(1, alive="ab") == {"b": "it was not ready in time"}


def test_a_lost_site_is_waited_for_again_only_if_the_round_needs_it():
    scene = Scene().send()
    scene.wait(61, alive="a")
    assert list(scene.send(fetching="a").wait(1, alive="a")) == ["b"]
    assert scene.send(needed=2, fetching="a").wait(60, alive="a") == {}
    assert list(scene.wait(1, alive="a")) == ["b"]


def test_a_site_that_awaits_its_turn_is_not_lost():
    assert Scene(take_turns=True).send(fetching="a").wait(500, alive="a") == {}
    scene = Scene(take_turns=True).send(fetching="a").answer("a")
    assert "never started" in scene.wait(61)["b"]
