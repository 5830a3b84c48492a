"""Runs in a sandbox: `guest_server.py ADDRESS:PORT...`. It echoes requests and WebSocket frames."""

import base64
import hashlib
import json
import socket
import sys
import threading

WEBSOCKET_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def answer(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as stream:
        line, headers = stream.readline().decode().strip(), {}
        while field := stream.readline().decode().strip():
            name, _, value = field.partition(": ")
            headers[name.lower()] = value
        if "upgrade" not in headers:
            body = stream.read(int(headers.get("content-length", 0)))
            echo = {"line": line, "headers": headers, "body": body.decode()}
            # Its end is the end of the connection.
            connection.sendall(b"HTTP/1.0 418 Teapot\r\n\r\n" + json.dumps(echo).encode())
            return
        proof = hashlib.sha1((headers["sec-websocket-key"] + WEBSOCKET_SALT).encode()).digest()
        connection.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n\x81\x05hello" % base64.b64encode(proof)
        )
        while head := stream.read(6):
            text = bytes(it ^ head[2 + at % 4] for at, it in enumerate(stream.read(head[1] & 127)))
            connection.sendall(bytes([head[0], len(text)]) + text)


def accept(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=answer, args=[listener.accept()[0]]).start()


for address in sys.argv[1:]:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    threading.Thread(
        target=accept, args=[socket.create_server((host, int(port)), family=family)]
    ).start()
print("ready", flush=True)
threading.Event().wait()
