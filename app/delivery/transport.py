"""Errors, TLS and HTTP utilities shared by the delivery transports."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID

from prostate_cad import __version__
from prostate_cad.errors import UserError
from prostate_cad.settings import Settings


class DeliveryError(UserError):
    """A delivery attempt failed."""


class InstanceRejectedError(DeliveryError):
    """The destination rejected one instance, but may accept others."""


@dataclass(frozen=True)
class OutboundInstance:
    """A DICOM file to send."""

    path: Path
    sop_class_uid: UID
    sop_instance_uid: str

    @classmethod
    def from_file(cls, path: Path) -> Self:
        file_meta = read_file_meta_info(path)
        return cls(path, file_meta.MediaStorageSOPClassUID, str(file_meta.MediaStorageSOPInstanceUID))


def create_tls_context(settings: Settings) -> ssl.SSLContext:
    """Return a client context that always verifies the peer's certificate and host name."""
    try:
        context = ssl.create_default_context(cafile=settings.delivery_ca_file)
        if settings.delivery_cert_file:
            # The empty password stops OpenSSL from prompting if the key is encrypted.
            context.load_cert_chain(settings.delivery_cert_file, settings.delivery_key_file, "")
    except OSError as error:
        raise DeliveryError(
            f"PROSTATE_CAD_DELIVERY_CA_FILE, _CERT_FILE or _KEY_FILE is not a readable, unencrypted PEM file: {error}"
        ) from error
    return context


@contextmanager
def open_http_client(settings: Settings) -> Iterator[httpx.Client]:
    """Yield a client that follows no redirects and ignores proxy environment variables."""
    try:
        with httpx.Client(
            verify=create_tls_context(settings),
            timeout=settings.delivery_timeout_seconds,
            trust_env=False,
            headers={"User-Agent": f"prostate-cad/{__version__}"},
        ) as client:
            yield client
    except (httpx.RequestError, httpx.InvalidURL) as error:
        raise DeliveryError(f"The request failed ({type(error).__name__}): {error}") from error


def format_status(response: httpx.Response) -> str:
    """Return the HTTP status line. The body is omitted because it may contain patient data."""
    status_code = response.status_code
    return f"HTTP {status_code} {httpx.codes.get_reason_phrase(status_code)}".strip()
