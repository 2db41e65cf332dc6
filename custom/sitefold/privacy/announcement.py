"""What a site announces for a secure sum. Apart from the protocol, so that other jobs import no cryptography."""

import hashlib
import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from sitefold.metrics.score import MOST_SAMPLES
from sitefold.protocol.messages import Sha256

Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=2**16)]


class Announcement(BaseModel):
    site: str
    context: Sha256  # of the run, its round, its sites and job, and the model that this site received
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)]
    peak: Annotated[float, Field(ge=0, le=1e12)]  # the largest change of a parameter, down to a power of two
    cipher_key: Sha256  # these two are X25519 keys, which have a hash's length
    mask_key: Sha256
    seed_hash: Sha256  # of its own mask's seed
    credential: Hex
    signature: Hex = "00"

    def signed_part(self) -> bytes:
        return statement("keys", self.model_dump(exclude={"signature"}))


def statement(kind: str, *parts: Any) -> bytes:
    """What is signed or hashed. No other use of a kit's key signs anything that begins like it."""
    return json.dumps(["sitefold secure sum 1", kind, *parts], sort_keys=True).encode()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def session_of(announcements: Sequence[Announcement]) -> str:
    """Every later message is bound to it. It holds each site's own fresh keys, so none can be replayed."""
    return digest(statement("session", [one.model_dump() for one in announcements]))
