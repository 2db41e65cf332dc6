"""Secure aggregation: its sums, its drop-outs, and a server that lies."""

import itertools
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nvflare.lighter.utils import Identity, generate_cert, generate_keys, serialize_cert, serialize_pri_key

from commands import events, metrics, result, sitefold, weights
from in_memory import federate, in_run, with_schema
from job_folders import NORMED_MODEL, write_job
from sitefold.config.job import numbered_sites
from sitefold.config.schema import FederationSettings
from sitefold.errors import InputError, OutOfRange, RunError
from sitefold.privacy.secure_sum import SHARE_BYTES, Party, digest, join_shares, split_secret
from sitefold.privacy.secure_sum_masks import FixedPoint, check_range, why_exposed
from sitefold.protocol.messages import FirstWeights, TrainAlone

SITES = numbered_sites(4)
PLAIN = {"federation.sites": 4, "federation.rounds": 1, "data.split": "dirichlet", "data.limit": 300, "train.steps": 2}
SECURE = PLAIN | {"federation.secure_aggregation": True}
PHASES = ["train", "share_keys", "send_masked", "confirm_survivors", "reveal_shares"]


@given(st.binary(min_size=32, max_size=32), st.integers(2, 5), st.integers(0, 2))
def test_any_enough_shares_give_the_secret_and_fewer_do_not(secret, needed, spare):
    shares = list(enumerate(split_secret(secret, needed, needed + spare), 1))
    assert {join_shares(dict(some), 32) for some in itertools.combinations(shares, needed)} == {secret}
    assert join_shares(dict(shares[: needed - 1]), 32) != secret


@given(
    st.lists(st.integers(1, 10**6), min_size=3, max_size=9),
    st.floats(1e-3, 1e3),
    st.sampled_from(["samples", "sqrt"]),
    st.integers(0, 99),
)
def test_the_mean_is_within_its_bound_and_integers_are_exact(samples, limit, weighting, seed):
    draw, federation = torch.Generator().manual_seed(seed), FederationSettings(secure_range=limit, weighting=weighting)
    shares = {str(site): count if weighting == "samples" else count**0.5 for site, count in enumerate(samples)}
    numbers, deltas = FixedPoint(federation, frozenset("w"), shares), {}
    for site in shares:
        inside = (torch.rand(50, generator=draw, dtype=torch.float64) * 2 - 1) * limit
        ends = torch.tensor([limit, -limit], dtype=torch.float64)
        deltas[site] = {"w": torch.cat([inside, ends]), "var": inside[:3] * 1e5, "n": torch.tensor(2**20 + 1)}
        check_range(deltas[site], ["w"], federation)
    wires = {
        site: numbers.masked(site, delta, [(digest(site.encode())[:32].encode(), 1)]) for site, delta in deltas.items()
    }
    cancel = [(digest(site.encode())[:32].encode(), -1) for site in shares]
    for place, (key, bound) in enumerate({"n": 0, "var": 1e-6, "w": len(samples) * limit * 2**-30}.items()):
        mean = numbers.mean(key, place, deltas["0"][key], {site: wire[key] for site, wire in wires.items()}, cancel)
        plain = sum(deltas[site][key].double() * share for site, share in shares.items()) / sum(shares.values())
        assert (mean - (2**20 + 1 if key == "n" else plain)).abs().max() <= bound


@pytest.mark.parametrize("value", [8.001, -9, torch.nan, torch.inf])
def test_a_value_out_of_range_is_an_error(value):
    with pytest.raises(OutOfRange, match="secure_range"):
        check_range({"w": torch.tensor([0.0, value])}, ["w"], FederationSettings())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(
        tmp_path_factory.mktemp("job"), {"model.name": "normed_sum:build"}, code={"normed_sum.py": NORMED_MODEL}
    )


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    """Certificates as NVFlare's provisioning makes them. The stranger's is from another root."""
    folder, specs = tmp_path_factory.mktemp("kits"), {}
    for root, names in (("ours", [*SITES, "server"]), ("other", ["stranger"])):
        root_key, root_public = generate_keys()
        root_cert = generate_cert(Identity(root), Identity(root), root_key, root_public, ca=True)
        for name in names:
            key, public = generate_keys()
            cert = generate_cert(Identity("site-2" if name == "stranger" else name), Identity(root), root_key, public)
            (folder / name).mkdir()
            files = {
                "client.crt": serialize_cert(cert),
                "client.key": serialize_pri_key(key),
                "rootCA.pem": serialize_cert(root_cert),
            }
            for file, content in files.items():
                (folder / name / file).write_bytes(content)
            specs[name] = {"kit": folder / name}
    return specs


def assert_close(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=2e-7, atol=1e-6)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"federation.strategy": "fedopt", "federation.weighting": "sqrt", "model.local": ["5.bias"]},
        {"federation.max_update_norm": 0.01, "model.freeze": ["1"]},
    ],
)
def test_the_server_sees_noise_and_gets_the_plain_mean(tmp_path, job, kits, more):
    sent = []
    run = federate(
        tmp_path / "run",
        SECURE | more,
        job,
        specs=kits,
        tamper=lambda s, task, reply: sent.append((task.kind, reply.tensors)),
    )
    assert_close(run, federate(tmp_path / "plain", PLAIN | more, job))
    assert {kind for kind, tensors in sent if tensors} == {"send_masked"}
    for masked in (tensors["5.weight"] / 2**31 for _, tensors in sent if tensors):
        assert masked.std() == pytest.approx(3**-0.5, abs=0.03)  # as if spread evenly
    assert {site["update_norm"] for site in metrics(run)[0]["sites"].values()} == {None}
    assert not list(run.rglob(".secure-sum*"))


@pytest.fixture(scope="module")
def plain_runs(tmp_path_factory, job):
    """Without a secure sum, by whether site-2's update counts."""
    folder, settings = tmp_path_factory.mktemp("plain"), PLAIN | {"federation.min_sites": 3}
    without = federate(folder / "without", settings, job, absent=lambda site, _: site == "site-2")
    return {True: federate(folder / "with", settings, job), False: without}


@pytest.mark.parametrize("phase", PHASES)
def test_a_site_may_drop_out_at_any_phase(tmp_path, job, plain_runs, phase):
    def gone(site, task):
        return site == "site-2" and task.kind in [*PHASES[PHASES.index(phase) :], "evaluate"]

    run, counted = federate(tmp_path / "run", SECURE, job, absent=gone), PHASES.index(phase) > 2
    assert_close(run, plain_runs[counted])
    assert result(run)["sites"]["site-2"]["rounds_joined"] == counted
    with pytest.raises(RunError, match="needs 3"):
        federate(tmp_path / "two", SECURE, job, absent=lambda site, task: gone(site.replace("3", "2"), task))


def test_the_bound_holds_when_nearly_all_the_weight_drops_out(tmp_path, job):
    small, kinds = {f"sites.{site}.data.limit": 8 for site in SITES[1:]} | {"data.split": "iid"}, set()
    run = federate(
        tmp_path / "run",
        SECURE | small,
        job,
        absent=lambda s, t: kinds.add(t.kind) or (s, t.kind) == ("site-1", "send_masked"),
    )
    assert "new_keys" in kinds
    assert_close(
        run,
        federate(
            tmp_path / "plain", PLAIN | small | {"federation.min_sites": 3}, job, absent=lambda s, t: s == "site-1"
        ),
    )


def test_a_site_out_of_range_is_left_out(tmp_path, job):
    run = federate(tmp_path, SECURE | {"sites.site-3.train.lr": 1e4}, job)
    assert [(fault["site"], "secure_range" in fault["cause"]) for fault in events(run, "fault")] == [("site-3", True)]


def test_an_unmasked_round_is_never_repeated_with_other_survivors(tmp_path, job, plain_runs):
    def crash(site, task, reply):
        if (site, task.kind) == ("site-4", "reveal_shares"):
            raise KeyboardInterrupt

    def without_one(site, task):
        return (site, task.kind) == ("site-4", "train")

    with pytest.raises(KeyboardInterrupt):
        federate(run := tmp_path / "run", SECURE, job, tamper=crash)
    with pytest.raises(RunError, match="was unmasked before"):
        federate(run, SECURE, job, resume=True, absent=without_one)
    forgetful = shutil.copytree(run, tmp_path / "forgetful")
    (forgetful / "checkpoints/unmasked.json").unlink()
    with pytest.raises(RunError, match="site-1: it found the server's part"):
        federate(forgetful, SECURE, job, resume=True, absent=without_one)
    assert_close(federate(run, SECURE, job, resume=True), plain_runs[True])


def swapped_key(kit):
    def lie(task, earlier, kits):
        if kit:
            false = Party.begin(
                "site-2",
                task.announced[1].context,
                5,
                1.0,
                kits[kit]["kit"],
                sites=SITES,
                needed=3,
                lineage="",
                round=1,
            ).own
        else:
            false = task.announced[1].model_copy(update={"mask_key": digest(b"mine")})
        return {"announced": [task.announced[0], false, *task.announced[2:]]}

    return lie


LIES = {
    "swaps a key": ("share_keys", swapped_key(None)),
    "signs a key as the server": ("share_keys", swapped_key("server")),
    "signs a key under another root": ("share_keys", swapped_key("stranger")),
    "replays a peer's keys": (
        "share_keys",
        lambda task, earlier, _: {"announced": [*task.announced[:3], earlier.announced[3]]},
    ),
    "inflates a peer's update": (
        "share_keys",
        lambda task, *_: {"announced": [*task.announced[:3], task.announced[3].model_copy(update={"peak": 4.0})]},
    ),
    "swaps the site's own key": (
        "share_keys",
        lambda task, *_: {"announced": [task.announced[0].model_copy(update={"peak": 4.0}), *task.announced[1:]]},
    ),
    "names too few peers": ("share_keys", lambda task, *_: {"announced": task.announced[:2]}),
    "names a peer twice": ("share_keys", lambda task, *_: {"announced": task.announced[:2] * 2}),
    "replays shares": ("send_masked", lambda task, earlier, _: {"sealed": earlier.sealed}),
    "leaves one peer's mask": ("send_masked", lambda task, *_: {"sealed": {"site-2": task.sealed["site-2"]}}),
    "names too few survivors": ("confirm_survivors", lambda *_: {"survivors": SITES[:2]}),
    "replays signatures": ("reveal_shares", lambda task, earlier, _: {"signatures": earlier.signatures}),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_site_refuses_a_server_that(tmp_path, kits, lie):
    (phase, change), earlier, replies = LIES[lie], {}, {}
    last = 2 if lie.startswith("replays") else 1

    def forge(site, task):
        if (site, task.kind) != ("site-1", phase):
            return task
        first = earlier.setdefault("task", task)
        return task.model_copy(update=change(task, first, kits)) if task.round == last else task

    def note(site, task, reply):
        replies[site, task.round, task.kind] = reply

    federate(tmp_path, SECURE | {"federation.rounds": last}, specs=kits, forge=forge, tamper=note)
    refusal = replies["site-1", last, phase]
    assert (refusal.fields["error"], refusal.fields.get("by_site"), refusal.tensors) == ("protocol", None, {})
    assert replies["site-3", last, phase].fields["error"] is None


def test_no_share_is_revealed_to_a_server_that_tells_different_survivors(tmp_path, kits):
    def forge(site, task):
        is_told_otherwise = task.kind == "confirm_survivors" and site in SITES[:2]
        return task.model_copy(update={"survivors": SITES[:3]}) if is_told_otherwise else task

    revealed = []
    with pytest.raises(RunError, match="to be false"):
        federate(
            tmp_path,
            SECURE,
            specs=kits,
            forge=forge,
            tamper=lambda s, t, r: t.kind == "reveal_shares" and revealed.append(r.fields),
        )
    assert [fields["error"] for fields in revealed] == ["protocol"] * 4


def test_sites_that_were_given_different_models_refuse(tmp_path, monkeypatch):
    from sitefold.server.federation import Federation

    def outgoing(self, model, sites):
        return {site: {key: one * (site == "site-1") for key, one in model.weights.items()} for site in sites}

    monkeypatch.setattr(Federation, "outgoing", outgoing)
    with pytest.raises(RunError, match="site-1: it found the server's part"):
        federate(tmp_path, SECURE)


@pytest.mark.parametrize("instead", ["confirm_survivors", FirstWeights, TrainAlone])
def test_a_site_gives_nothing_out_of_turn(tmp_path, instead):
    tasks, replies = {}, {}

    def forge(site, task):
        tasks[task.kind] = task
        if (site, task.kind) != ("site-1", "reveal_shares"):
            return task
        if isinstance(instead, str):  # to get the other kind of share for one peer
            return tasks[instead].model_copy(update={"survivors": SITES[:3]})
        return instead(**tasks["train"].model_dump(include=instead.model_fields.keys() - {"kind"}))

    federate(tmp_path, SECURE, forge=forge, tamper=lambda site, task, reply: replies.update({(site, task.kind): reply}))
    assert replies["site-1", "reveal_shares"].fields["error"]
    assert not replies["site-1", "reveal_shares"].tensors


@pytest.mark.parametrize(
    "change",
    [lambda task: in_run(task, site_index=1), lambda task: with_schema(task, classes=task.data_schema.classes[::-1])],
    ids=["place", "classes"],
)
def test_a_site_that_was_set_up_apart_signs_nothing(tmp_path, change):
    def forge(site, task):
        return change(task) if (site, task.kind) == ("site-1", "hello") else task

    seen = []
    federate(
        tmp_path, SECURE, forge=forge, tamper=lambda site, _, reply: site == "site-1" and seen.append(reply.fields)
    )
    assert "protocol" in [fields["error"] for fields in seen]


def test_a_site_that_was_set_up_with_a_schema_does_not_train_without_one(tmp_path):
    def forge(site, task):
        return task.model_copy(update={"data_schema": None}) if task.kind == "train" else task

    with pytest.raises(RunError, match="to be false"):
        federate(tmp_path, SECURE, forge=forge)


def at_the_others(key, value):
    return {f"sites.{site}.{key}": value for site in SITES[1:]}


SUMS_OF_ONE = {
    "a rate of next to nothing": at_the_others("train.lr", 1e-30),
    "a negligible rate": at_the_others("train.lr", 1e-6),
    "a clip": at_the_others("train.clip", 1e-9),
    "a schedule": at_the_others("train.warmup_steps", 10**9),
    "a range that rounds the others away": at_the_others("train.lr", 1e-3) | {"federation.secure_range": 1e8},
    "a sum of two": {f"sites.{site}.train.lr": 1e-30 for site in SITES[2:]},
}


def test_an_honest_server_asks_for_no_sum_of_one(tmp_path):
    with pytest.raises(RunError, match=r"round 1 stays masked: fewer than 3 updates weigh"):
        federate(tmp_path, SECURE | SUMS_OF_ONE["a negligible rate"])


@pytest.mark.parametrize("way", SUMS_OF_ONE)
def test_a_sum_of_one_stays_masked_even_if_the_server_asks(tmp_path, monkeypatch, way):
    monkeypatch.setattr("sitefold.server.secure_sum.why_exposed", lambda *_: None)
    errors = {}
    with pytest.raises(RunError, match="to be false"):
        federate(
            tmp_path,
            SECURE | SUMS_OF_ONE[way],
            tamper=lambda site, task, reply: errors.setdefault(task.kind, []).append(reply.fields["error"]),
        )
    assert errors["confirm_survivors"] == ["protocol"] * 4 and "reveal_shares" not in errors


def test_a_site_that_learns_nothing_is_in_the_mean_but_hides_nobody(tmp_path):
    idle = {"sites.site-4.train.lr": 1e-30}
    assert_close(federate(tmp_path / "run", SECURE | idle), federate(tmp_path / "plain", PLAIN | idle))
    with pytest.raises(RunError, match="updates of site-4 are 0 or round to nothing"):
        federate(tmp_path / "fewer", SECURE | idle, absent=lambda s, task: (s, task.kind) == ("site-2", "send_masked"))


@pytest.mark.parametrize("peak", [0.0, 2**-6], ids=["only buffers change", "parameters too"])
@pytest.mark.parametrize(
    ("samples", "weighting", "hidden"),
    [(500, "samples", True), (10**4, "samples", False), (10**12, "samples", False), (10**12, "equal", True)],
)
def test_no_site_may_outweigh_the_rest(peak, samples, weighting, hidden):
    run = {"sites": SITES, "needed": 3, "lineage": "", "round": 1}
    told = [Party.begin(s, digest(b""), samples if s == "site-1" else 1, peak, None, **run).own for s in SITES]
    assert (why_exposed(FederationSettings(weighting=weighting), told, SITES, 3) is None) == hidden


def test_a_false_share_is_never_a_wrong_sum(tmp_path):
    def spoil(site, task, reply):
        if (site, task.kind) == ("site-3", "reveal_shares"):
            reply.fields["by_site"]["site-1"] = "00" * SHARE_BYTES

    with pytest.raises(RunError, match="do not give site-1's mask"):
        federate(tmp_path, SECURE, tamper=spoil)


def test_it_goes_with_privacy_and_ends_when_too_few_can_train(tmp_path):
    limits = {f"sites.{site}.train.max_steps": 2 for site in SITES[:2]}
    private = {"privacy.epsilon": 2.0, "federation.rounds": 3, "data.split": "iid", "train.batch_size": 75}
    stored = result(federate(tmp_path, SECURE | limits | private))  # steps on all rows are quick to account for
    assert (stored["status"], stored["rounds_completed"]) == ("completed", 1)
    assert all(0 < site["privacy"]["epsilon"] <= 2 for site in stored["sites"].values())


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"federation.sites": 2}, "each would learn"),
        ({"federation.compression": "int8"}, "own scale"),
        ({"federation.compare_alone": True}, "would send it"),
        ({"federation.strategy": "median"}, "single updates"),
        ({"federation.sites_per_round": 3}, "two thirds"),
    ],
)
def test_what_needs_single_updates_is_refused(tmp_path, more, words):
    with pytest.raises(InputError, match=words):
        federate(tmp_path, SECURE | more)


@pytest.mark.lengthy
def test_a_poc_signs_with_its_kits_and_sends_a_large_model(tmp_path):
    wide = "from torch.nn import *\nbuild = lambda n: Sequential(Flatten(), Linear(64, 70_000), Linear(70_000, n))"
    settings = PLAIN | {
        "federation.sites": 3,
        "model.name": "wide_sum:build",
        "train.ranks": 1,
        "train.threads": 1,
        "train.lr": 1e-4,
    }
    job = write_job(tmp_path / "job", settings, code={"wide_sum.py": wide})
    sitefold("run", job, "--on", "poc", "--out", "run", cwd=tmp_path, settings={"federation.secure_aggregation": True})
    assert_close(tmp_path / "run", federate(tmp_path / "plain", settings, job))
    sent = [json.loads(line) for line in (tmp_path / "run/sites/site-1/sent.jsonl").read_text().splitlines()]
    assert [line["kind"] for line in sent if line["arrays"]] == ["send_masked"]
