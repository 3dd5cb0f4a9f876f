"""Which addresses are on the public internet. Nothing here does any I/O."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

# `is_global` alone will not do: it is true of multicast, and its tables differ between releases.
_NOT_PUBLIC_V4 = (
    IPv4Network("168.63.129.16/32"),  # Azure's platform services, on every one of its machines.
    IPv4Network("192.0.0.0/24"),  # Protocol assignments.
    IPv4Network("192.88.99.0/24"),  # 6to4 relays.
    IPv4Network("224.0.0.0/4"),  # Multicast.
)
_UNICAST_V6 = IPv6Network("2000::/3")
_NOT_PUBLIC_V6 = (
    IPv6Network("2001::/23"),  # Protocol assignments, with Teredo's tunnels to IPv4.
    IPv6Network("2002::/16"),  # 6to4's tunnels.
    IPv6Network("3fff::/20"),  # Documentation.
)
# These stand for the IPv4 address in their last 32 bits: mapped addresses, and NAT64's.
_TRANSLATED = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))


def parse(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def is_public(text: str) -> bool:
    """False also for text that is not an address in its standard form."""
    address = parse(text)
    if isinstance(address, IPv6Address):
        if not any(address in network for network in _TRANSLATED):
            is_reserved = any(address in network for network in _NOT_PUBLIC_V6)
            return address in _UNICAST_V6 and address.is_global and not is_reserved
        address = IPv4Address(address.packed[-4:])
    if address is None:
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC_V4)
