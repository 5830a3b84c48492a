"""Servers for container.py to talk to. They end when standard input does."""

import json
import socket
import struct
import sys
import threading
from pathlib import Path


def plain(address):
    return [address[0].removeprefix("::ffff:"), address[1]]


def mirror(connection, caller):
    """Tells the caller its own address, and then echoes."""
    connection.sendall(json.dumps(plain(caller)).encode() + b"\n")
    while data := connection.recv(65536):
        connection.sendall(data)


def call_back(connection, _):
    """Calls the address that it is given, and tells from where, and what came back."""
    kind, host, port = json.loads(connection.makefile().readline())
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, kind
    ) as caller:
        try:
            caller.connect((host, port))
            caller.send(b"ping")
            answer = [plain(caller.getsockname()), caller.recv(100).decode()]
        except OSError as error:
            answer = error.errno
    connection.sendall(json.dumps(answer).encode())


def reset(connection, _):
    connection.recv(1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def count(connection, _):
    Path("received").write_text(str(len(connection.makefile("rb").read())))


def attend(service, connection, caller):
    with connection:
        service(connection, caller)


def serve(listener, service):
    while True:
        spawn(attend, service, *listener.accept())


def mirror_datagrams(server):
    while True:
        data, caller = server.recvfrom(65536)
        server.sendto(json.dumps([plain(caller), len(data)]).encode(), caller)


def spawn(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


for port, service in enumerate([mirror, call_back, reset, count], 7000):
    spawn(
        serve,
        socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True),
        service,
    )
for family, address in [
    (socket.AF_INET6, ("::", 7000)),
    (socket.AF_INET, ("127.0.0.11", 7053)),
]:
    server = socket.socket(family, socket.SOCK_DGRAM)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(address)
    spawn(mirror_datagrams, server)
print("ready", flush=True)
sys.stdin.read()
