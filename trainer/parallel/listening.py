"""Server sockets that listen on one address alone."""

import socket


def listener(address: str, port: int = 0) -> socket.socket:
    """Unless torch's store is given such a socket, it listens on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
