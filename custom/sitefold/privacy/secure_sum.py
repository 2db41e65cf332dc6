"""Double masking (Bonawitz et al., 2017), against a server that may lie: a site's steps, and the server's last."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from secrets import randbelow
from typing import Any, Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import NameOID
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from sitefold.config.schema import FederationSettings
from sitefold.errors import InputError, ProtocolError, RunError
from sitefold.files import PRIVATE, make_private_folder, replacing
from sitefold.privacy.masks import FixedPoint, Masks, why_exposed
from sitefold.privacy.randomness import KEY_BYTES, new_key
from sitefold.privacy.records import adding_to
from sitefold.protocol.messages import Announcement, Instruction
from sitefold.tensors import Weights, under_prefix, with_prefix

_PSS = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
_FALSE = (InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound, ValueError, TypeError)
UNMASKED_FILE = "unmasked.json"
SHARE_BYTES = 66
_PRIME = 2**521 - 1  # the field of Shamir's secret sharing, which `cryptography` lacks
Stage = Literal["announced", "shared", "masked", "confirmed", "revealed"]
_NONCE = bytes(12)  # each key seals one message


def statement(kind: str, *parts: Any) -> bytes:
    """What is signed or hashed. No other use of a kit's key signs anything that begins like it."""
    return json.dumps(["sitefold secure sum 1", kind, *parts], sort_keys=True).encode()


def digest(content: bytes) -> str:
    """SHA-256, in hex."""
    return hashlib.sha256(content).hexdigest()


def session_of(announcements: Sequence[Announcement]) -> str:
    """Every later message is bound to it. It holds each site's own fresh keys, so none can be replayed."""
    return digest(statement("session", [one.model_dump() for one in announcements]))


def _signed_part(announcement: Announcement) -> bytes:
    return statement("keys", announcement.model_dump(exclude={"signature"}))


class KitIdentity:
    """Signs with the key of NVFlare's start-up kit. A site's credential is its certificate under this kit's root."""

    def __init__(self, startup: Path) -> None:
        try:
            self.credential = (startup / "client.crt").read_bytes()
            self._root = x509.load_pem_x509_certificate((startup / "rootCA.pem").read_bytes())
            # It is the site's own key, and checking it takes longer than a round's other cryptography.
            key = (startup / "client.key").read_bytes()
            self._key: Any = serialization.load_pem_private_key(key, None, unsafe_skip_rsa_key_validation=True)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Secure aggregation signs with the key in {startup}, which cannot be read: {error}"
            ) from None
        if not isinstance(self._key, rsa.RSAPrivateKey):
            raise InputError(f"Secure aggregation needs an RSA key, as NVFlare provisions, and {startup} has another.")

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message, *_PSS)

    def is_signed(self, message: bytes, signature: bytes, site: str, credential: bytes) -> bool:
        try:
            chain, now = x509.load_pem_x509_certificates(credential), datetime.now(UTC)
            for certificate, issuer in pairwise([*chain, self._root]):
                certificate.verify_directly_issued_by(issuer)
                may_issue = (
                    issuer == self._root or issuer.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
                )
                if not (may_issue and certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc):
                    return False
            key, names = chain[0].public_key(), chain[0].subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            if not isinstance(key, rsa.RSAPublicKey) or [name.value for name in names] != [site]:
                return False
            key.verify(signature, message, *_PSS)
        except _FALSE:
            return False
        return True


class ThrowawayIdentity:
    """For a simulation: the same steps, and no proof of who anybody is."""

    def __init__(self, secret: bytes) -> None:
        self._key = ed25519.Ed25519PrivateKey.from_private_bytes(secret)
        self.credential = self._key.public_key().public_bytes_raw()

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)

    def is_signed(self, message: bytes, signature: bytes, site: str, credential: bytes) -> bool:
        try:
            ed25519.Ed25519PublicKey.from_public_bytes(credential).verify(signature, message)
        except _FALSE:
            return False
        return True


class Party(BaseModel):
    """One site's secrets for one attempt at one round. It takes each step once, in order. Bytes are kept in hex."""

    format: Literal[1] = 1
    site: str
    sites: list[str]
    needed: int
    lineage: str
    round: int
    kit: Path | None
    secrets: dict[str, str]
    own: Announcement
    stage: Stage = "announced"
    announced: list[Announcement] = []
    shares: dict[str, str] = {}  # by whose they are: of its mask key, then of its seed
    survivors: list[str] = []

    @classmethod
    def begin(cls, site: str, context: str, samples: int, peak: float, kit: Path | None, **run: object) -> Self:
        secrets = {name: new_key().hex() for name in ("cipher", "mask", "seed", "throwaway")}
        identity = _identity(kit, secrets)
        keys = {f"{name}_key": _public(bytes.fromhex(secrets[name])) for name in ("cipher", "mask")}
        own = Announcement(
            site=site,
            context=context,
            samples=samples,
            peak=peak,
            seed_hash=digest(bytes.fromhex(secrets["seed"])),
            credential=identity.credential.hex(),
            **keys,
        )
        own.signature = identity.sign(_signed_part(own)).hex()
        return cls.model_validate({"site": site, "kit": kit, "secrets": secrets, "own": own, **run})

    def renew(self) -> None:
        """New keys for the same update, if its masks are still whole."""
        self._advance("masked", "revealed")
        run = self.model_dump(include={"sites", "needed", "lineage", "round"})
        vars(self).update(
            vars(self.begin(self.site, self.own.context, self.own.samples, self.own.peak, self.kit, **run))
        )

    def share(self, announced: Sequence[Announcement]) -> dict[str, str]:
        """For each peer, its shares of this site's two secrets, sealed."""
        self._advance("announced", "shared")
        self._check_set([one.site for one in announced], self.sites, "sent keys")
        identity = _identity(self.kit, self.secrets)
        for one in announced:
            signed = bytes.fromhex(one.signature), one.site, bytes.fromhex(one.credential)
            if not identity.is_signed(_signed_part(one), *signed) or (one.site == self.site and one != self.own):
                raise ProtocolError(
                    f"The keys that the server gives as {one.site}'s are not signed by that site for this round."
                )
            if one.context != self.own.context:
                raise ProtocolError(
                    f"{one.site} signed its keys for another round, job or model than this site was given."
                )
        self.announced = list(announced)
        split = (split_secret(self._secret(name), self.needed, len(announced)) for name in ("mask", "seed"))
        shares = {one.site: b"".join(pair) for one, *pair in zip(announced, *split, strict=True)}
        self.shares = {self.site: shares.pop(self.site).hex()}
        return {site: self._cipher(self.site, site).encrypt(_NONCE, pair, None).hex() for site, pair in shares.items()}

    def masks(self, sealed: Mapping[str, str]) -> Masks:
        """From the shares that peers sent this site: its own mask, and one with each of them."""
        self._advance("shared", "masked")
        self._check_set([self.site, *sealed], self._by_site, "sent shares")
        for site, box in sealed.items():
            try:
                self.shares[site] = self._cipher(site, self.site).decrypt(_NONCE, bytes.fromhex(box), None).hex()
            except InvalidTag:
                raise ProtocolError(
                    f"The shares given as {site}'s were not sealed by it, for this site, in this round."
                ) from None
        peers = (self._by_site[site] for site in sealed)
        return [(self._secret("seed"), 1), *_paired(self._secret("mask"), self.site, peers, session_of(self.announced))]

    def confirm(self, survivors: Sequence[str], federation: FederationSettings) -> str:
        self._advance("masked", "confirmed")
        self._check_set(survivors, self.shares, "sent an update")
        if why := why_exposed(federation, self.announced, survivors, self.needed):
            raise ProtocolError(f"The server asks to unmask a sum that is not one of several: {why}.")
        self.survivors = sorted(survivors)
        return _identity(self.kit, self.secrets).sign(self._verdict()).hex()

    def reveal(self, signatures: Mapping[str, str]) -> dict[str, str]:
        """For each site one share, never both: of its seed if it survived, and else of its mask key."""
        self._advance("confirmed", "revealed")
        self._check_set(list(signatures), self.survivors, "confirmed the survivors")
        identity = _identity(self.kit, self.secrets)
        for site, signature in signatures.items():
            credential = bytes.fromhex(self._by_site[site].credential)
            if not identity.is_signed(self._verdict(), bytes.fromhex(signature), site, credential):
                raise ProtocolError(f"{site} did not sign the list of survivors that this site was told.")
        half = 2 * SHARE_BYTES
        return {site: pair[half:] if site in self.survivors else pair[:half] for site, pair in self.shares.items()}

    @property
    def _by_site(self) -> dict[str, Announcement]:
        return {one.site: one for one in self.announced}

    def _secret(self, name: str) -> bytes:
        return bytes.fromhex(self.secrets[name])

    def _verdict(self) -> bytes:
        return statement("survivors", session_of(self.announced), self.own.context, self.survivors)

    def _cipher(self, sender: str, receiver: str) -> AESGCM:
        peer = self._by_site[receiver if sender == self.site else sender]
        purpose = statement("shares", session_of(self.announced), sender, receiver)
        return AESGCM(_agreed(self._secret("cipher"), peer.cipher_key, purpose))

    def _advance(self, expected: Stage, following: Stage) -> None:
        if self.stage != expected:
            raise ProtocolError(
                f"The server asks for a step out of turn, or a second time: this site has {self.stage}."
            )
        self.stage = following

    def _check_set(self, sites: Sequence[str], among: Collection[str], did: str) -> None:
        if len(set(sites)) < max(len(sites), self.needed) or self.site not in sites or not set(sites) <= set(among):
            raise ProtocolError(
                f"The server says that {', '.join(sites)} {did}. A secure sum needs {self.needed} different ones of "
                f"{', '.join(among)}, this site among them."
            )


class HeldUpdate:
    """A site's update and `Party`, on rank 0's disk: NVFlare's simulator may start the ranks anew for every step.

    The names of its files start with a dot, so that no copy of a run takes them along.
    """

    def __init__(self, folder: Path, ledger: Path, federation: FederationSettings) -> None:
        self._party_file, self._update_file = folder / ".secure-sum.json", folder / ".secure-sum.safetensors"
        self._unmasked, self.federation = ledger.with_name(UNMASKED_FILE), federation

    def hold(self, party: Party, delta: Weights, parameters: Sequence[str]) -> None:
        make_private_folder(self._party_file.parent)
        self._forget()
        trainable = {key: delta.pop(key) for key in parameters}
        # Neither flushed nor checked, for speed: after a loss of power the round is gone in any case.
        save_file(with_prefix("parameter/", trainable) | with_prefix("buffer/", delta), self._update_file)
        self._keep(party)

    @contextmanager
    def step(self, instruction: Instruction) -> Iterator[Party]:
        """What the step learned is stored before its reply leaves. After a refusal the attempt is over."""
        party = Party.model_validate_json(self._party_file.read_bytes()) if self._party_file.exists() else None
        if not party or (party.lineage, party.round) != (instruction.run.lineage, instruction.round):
            raise ProtocolError("The server asks for a step of a secure sum that this site has no update in.")
        try:
            yield party
        except ProtocolError:
            self._forget()
            raise
        self._forget() if party.stage == "revealed" else self._keep(party)

    def masked(self, party: Party, sealed: Mapping[str, str]) -> Weights:
        masks, stored = party.masks(sealed), load_file(self._update_file)
        trainable = under_prefix("parameter/", stored)
        numbers = FixedPoint.of(self.federation, list(trainable), party.announced)
        return numbers.masked(party.site, trainable | under_prefix("buffer/", stored), masks)

    def note_unmasking(self, party: Party) -> None:
        """Two sums of one round, over sets that differ by a site, would give that site's update."""
        which = {"lineage": party.lineage, "round": party.round}
        with adding_to(self._unmasked) as (entries, new):
            earlier = [entry["survivors"] for entry in entries if which.items() <= entry.items()]
            if earlier and earlier[0] != party.survivors:
                raise ProtocolError(
                    f"Round {party.round} was unmasked for {', '.join(earlier[0])}, and is never repeated with others."
                )
            new += [] if earlier else [which | {"survivors": party.survivors}]

    def _keep(self, party: Party) -> None:
        with replacing(self._party_file) as scratch:
            scratch.touch(PRIVATE)
            scratch.write_text(party.model_dump_json(), "utf-8")

    def _forget(self) -> None:
        for file in (self._party_file, self._update_file):
            file.unlink(missing_ok=True)


def masks_to_cancel(
    announced: Sequence[Announcement],
    shared: Collection[str],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, str]],
) -> Masks:
    """At the server. `revealed` has each answering site's shares, by whose they are. A wrong one is an error."""
    places, session = {one.site: place for place, one in enumerate(announced, 1)}, session_of(announced)
    alive, masks = [one for one in announced if one.site in survivors], list[tuple[bytes, int]]()
    for one in (one for one in announced if one.site in shared):
        secret = join_shares({places[site]: bytes.fromhex(own[one.site]) for site, own in revealed.items()}, KEY_BYTES)
        if one.site in survivors and digest(secret) == one.seed_hash:
            masks.append((secret, -1))
        elif one.site not in survivors and _public(secret) == one.mask_key:
            masks += _paired(secret, one.site, alive, session)  # what it would have added
        else:
            raise RunError(f"The sites' shares do not give {one.site}'s mask, so one of them is false. Try --resume.")
    return masks


def split_secret(secret: bytes, needed: int, count: int) -> list[bytes]:
    """Shamir's shares for the places 1 to `count`. Fewer than `needed` of them say nothing of the secret."""
    coefficients = [int.from_bytes(secret), *(randbelow(_PRIME) for _ in range(needed - 1))]
    values = (sum(one * x**power for power, one in enumerate(coefficients)) % _PRIME for x in range(1, count + 1))
    return [value.to_bytes(SHARE_BYTES) for value in values]


def join_shares(shares: Mapping[int, bytes], length: int) -> bytes:
    """From shares by their places. Wrong or too few shares give other bytes, so the caller checks the result."""
    secret = 0
    for x, share in shares.items():
        term = int.from_bytes(share)
        for other in shares.keys() - {x}:
            term = term * other * pow(other - x, -1, _PRIME) % _PRIME
        secret += term
    return (secret % _PRIME).to_bytes(SHARE_BYTES)[-length:]


def _paired(secret: bytes, site: str, peers: Iterable[Announcement], session: str) -> list[tuple[bytes, int]]:
    purpose = statement("mask", session)
    return [(_agreed(secret, peer.mask_key, purpose), 1 if site < peer.site else -1) for peer in peers]


def _agreed(secret: bytes, public: str, purpose: bytes) -> bytes:
    try:
        peer = X25519PublicKey.from_public_bytes(bytes.fromhex(public))
        shared = X25519PrivateKey.from_private_bytes(secret).exchange(peer)
    except ValueError:
        raise ProtocolError("A site has announced a key that gives no secret.") from None
    return HKDF(hashes.SHA256(), KEY_BYTES, None, purpose).derive(shared)


def _public(secret: bytes) -> str:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw().hex()


def _identity(kit: Path | None, secrets: Mapping[str, str]) -> KitIdentity | ThrowawayIdentity:
    return KitIdentity(kit) if kit else ThrowawayIdentity(bytes.fromhex(secrets["throwaway"]))
