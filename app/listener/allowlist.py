"""The allowlist of calling AE titles and their networks."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from prostate_cad.errors import UserError
from prostate_cad.settings import Settings

WILDCARD_AE_TITLE = "*"


@dataclass(frozen=True)
class AllowlistEntry:
    ae_title: str
    network: IPv4Network | IPv6Network

    def matches(self, ae_title: str, address: str) -> bool:
        return self.ae_title in (WILDCARD_AE_TITLE, ae_title) and _parse_address(address) in self.network


def build_allowlist(settings: Settings) -> tuple[AllowlistEntry, ...]:
    if settings.allowed_callers:
        return tuple(map(_parse_entry, settings.allowed_callers))
    if not is_loopback(settings.host):
        raise UserError(
            f"The DICOM listener will not start on {settings.host} without "
            "PROSTATE_CAD_ALLOWED_CALLERS, such as PACS@10.0.0.5,SCANNER@10.0.1.0/24."
        )
    return _parse_entry(f"{WILDCARD_AE_TITLE}@127.0.0.0/8"), _parse_entry(f"{WILDCARD_AE_TITLE}@::1")


def is_loopback(host: str) -> bool:
    try:
        address_infos = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        raise UserError(f"PROSTATE_CAD_HOST: {host} cannot be resolved to an IP address.") from None
    return all(_parse_address(str(address_info[4][0])).is_loopback for address_info in address_infos)


def _parse_entry(entry: str) -> AllowlistEntry:
    ae_title, _, network = entry.rpartition("@")
    invalid_entry_error = UserError(
        f"PROSTATE_CAD_ALLOWED_CALLERS: {entry} is not AE@address or AE@network, "
        "such as PACS@10.0.0.5 or SCANNER@10.0.1.0/24."
    )
    if not ae_title.strip():
        raise invalid_entry_error
    try:
        return AllowlistEntry(ae_title.strip(), ip_network(network.strip(" []"), strict=False))
    except ValueError:
        raise invalid_entry_error from None


def _parse_address(text: str) -> IPv4Address | IPv6Address:
    """Parse `text`, unmapping the ::ffff:a.b.c.d that dual-stack sockets report for IPv4 peers."""
    address = ip_address(text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
