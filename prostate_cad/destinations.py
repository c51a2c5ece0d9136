"""Parsing of the delivery destination URLs."""

from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

_URL_FORMATS = "dicom://AE@host:port, dicoms://AE@host:port or the http(s) root of a DICOMweb server"
_MAX_AE_TITLE_LENGTH = 16


class ObjectKind(StrEnum):  # The class name is a public OpenAPI schema name.
    """The DICOM object types of a result, in delivery order: referenced objects come first."""

    SEG = "seg"
    SR = "sr"
    MAP = "map"
    SC = "sc"
    RTSTRUCT = "rtstruct"


@dataclass(frozen=True)
class DicomDestination:
    address: str
    """The URL without options, which identifies the destination in the database and in logs."""
    object_types: tuple[ObjectKind, ...]
    ae_title: str
    host: str
    port: int
    uses_tls: bool


@dataclass(frozen=True)
class DicomWebDestination:
    address: str
    """The DICOMweb root, without credentials or options."""
    object_types: tuple[ObjectKind, ...]
    credentials: tuple[str, str] | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)


Destination = DicomDestination | DicomWebDestination


def parse_destination(url_text: str) -> Destination:
    """Parse a destination URL, or raise `ValueError`. Messages omit invalid values, which may contain secrets."""
    url = urlsplit(url_text.strip())
    try:
        port = url.port
    except ValueError:
        raise ValueError("A destination's port must be an integer from 0 to 65535.") from None
    if url.scheme not in ("dicom", "dicoms", "http", "https") or not url.hostname:
        raise ValueError(f"A destination must be {_URL_FORMATS}.")
    # A plus sign separates object types or is part of a token. It never encodes a space.
    options = dict(parse_qsl(url.query.replace("+", "%2B"), keep_blank_values=True))
    object_types = _parse_object_types(options.pop("objects", None))
    if url.scheme.startswith("http"):
        destination: Destination = _parse_dicomweb_destination(url, object_types, options.pop("token", None))
    else:
        destination = _parse_dicom_destination(url, url.hostname, port, object_types)
    if options:
        raise ValueError(
            f"{destination.address} has an unknown option. Valid options: objects=, and token= for DICOMweb."
        )
    return destination


def _parse_object_types(option_value: str | None) -> tuple[ObjectKind, ...]:
    if option_value is None:
        return tuple(ObjectKind)
    type_names = set(option_value.lower().split("+"))
    if not type_names <= set(ObjectKind):
        raise ValueError(f"A destination's objects= must be a subset of {'+'.join(ObjectKind)}.")
    return tuple(object_type for object_type in ObjectKind if object_type in type_names)


def _parse_dicom_destination(
    url: SplitResult, host: str, port: int | None, object_types: tuple[ObjectKind, ...]
) -> DicomDestination:
    ae_title = unquote(url.netloc.rpartition("@")[0]).strip()
    if not port or url.path.strip("/") or not ae_title:
        raise ValueError(f"A C-STORE destination must be {url.scheme}://AE@host:port.")
    has_valid_characters = ae_title.isascii() and ae_title.isprintable() and "\\" not in ae_title
    if len(ae_title) > _MAX_AE_TITLE_LENGTH or not has_valid_characters:
        raise ValueError(f"The AE title for {host} must have at most 16 printable ASCII characters and no backslash.")
    address = f"{url.scheme}://{url.netloc}"
    return DicomDestination(address, object_types, ae_title, host, port, uses_tls=url.scheme == "dicoms")


def _parse_dicomweb_destination(
    url: SplitResult, object_types: tuple[ObjectKind, ...], token: str | None
) -> DicomWebDestination:
    root_path = url.path.rstrip("/").removesuffix("/studies")
    address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{root_path}"
    credentials = (unquote(url.username), unquote(url.password or "")) if url.username else None
    if token is not None and (credentials or not (token.isascii() and token.isprintable() and token)):
        raise ValueError(f"{address} accepts either user:password@ or a token= of ASCII characters.")
    return DicomWebDestination(address, object_types, credentials, token)
