"""The address that the server listens on."""

import os
import socket
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """No name other than ``localhost`` counts, because its owner decides what it resolves to."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def find_bind_error(host: str, port: int) -> str | None:
    """Why this machine cannot listen on the address, or ``None`` if it can.

    Serve's proxy sets ``SO_REUSEPORT``, so it would share a port with another proxy unnoticed.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "Unknown host"
        return (
            f"Cannot listen on {format_address(host, port)}: {reason}. "
            "Give another --port or --host"
        )
    return None
