"""Keeps traffic to this machine away from the environment's proxy, which could not deliver it."""

import ipaddress
import os
import urllib.request

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address


def bypass_proxy_for_loopback() -> None:
    """For libraries that take their proxy only from the environment, and for our children."""
    proxies = urllib.request.getproxies()
    listed = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in listed:
        hosts = ",".join(dict.fromkeys([*listed, *_LOOPBACK]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
