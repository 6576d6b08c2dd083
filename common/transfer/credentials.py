"""What lets the processes of one cluster recognise each other."""

import hashlib
import hmac
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

TLS_NAME = "baton-pipeline"


@dataclass(frozen=True)
class Credentials:
    """Links always ask for the secret. Between hosts there is a certificate too, and they are encrypted."""

    secret: str = field(repr=False)
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)

    @property
    def encrypted(self) -> bool:
        return self.certificate is not None

    def derive(self, purpose: str) -> bytes:
        """32 bytes for one use, from which neither the secret nor the bytes for another use follow."""
        return hmac.digest(self.secret.encode(), purpose.encode(), hashlib.sha256)


def between_hosts(secret: str) -> Credentials:
    """Makes a certificate for this launch. The router trusts no other."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Credentials(secret, certificate.public_bytes(pem), private_key)


def endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
