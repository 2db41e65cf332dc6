"""Who signed a message: by the keys of NVFlare's start-up kits or, in a simulation, by throwaway ones."""

from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, padding, rsa
from cryptography.x509.oid import NameOID

from sitefold.errors import InputError

_PSS = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
_FALSE = (InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound, ValueError, TypeError)


class KitIdentity:
    """A credential, by which others check a site's signatures, is its certificate under this kit's own root."""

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
    """The same steps, and no proof of who anybody is."""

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
