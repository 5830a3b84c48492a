"""Sockets to the servers of world.py behave alike on Linux and in a sandbox. Takes the host to use."""
import errno
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import threading

HOST = socket.gethostbyname(sys.argv[1])


def fails(action, *args):
    try:
        action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]


def wait(connection, events):
    with select.epoll() as epoll:
        epoll.register(connection, events | select.EPOLLET)
        return epoll.poll()[0][1]


with socket.create_connection((HOST, 7)) as echo:
    print("ends", echo.getpeername(), echo.getsockname()[0], fails(echo.connect, (HOST, 7)))
    echo.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("empty", fails(echo.recv, 1, socket.MSG_DONTWAIT))
    echo.sendall(b"hello there")
    print("peek", echo.recv(11, socket.MSG_PEEK | socket.MSG_WAITALL))
    print("unread", struct.unpack("i", fcntl.ioctl(echo, termios.FIONREAD, b"1234")))
    print("read", echo.recv(5), os.read(echo.fileno(), 99))

with socket.create_connection((HOST, 7)) as echo:
    data = b"\0" + os.urandom(20 << 20)
    threading.Thread(target=lambda: (echo.sendall(data), echo.shutdown(socket.SHUT_WR))).start()
    print("bulk", echo.makefile("rb").read() == data, echo.recv(1), fails(echo.send, b"x"))

for port in 25, 1:
    with socket.socket() as late:
        late.setblocking(False)
        started = fails(late.connect, (HOST, port))
        failed = wait(late, select.EPOLLOUT) & select.EPOLLERR
        print("connect", started, failed, late.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
print("closed", fails(socket.create_connection, (HOST, 1)))

with socket.socket(socket.AF_INET6) as mapped:
    mapped.connect(("::ffff:" + HOST, 25))
    print("greeting", wait(mapped, select.EPOLLIN), mapped.recv(99), mapped.getpeername()[0])

for take in socket.socket.recv, lambda it, size: os.read(it.fileno(), size):
    with socket.create_connection((HOST, 26)) as rude:
        rude.send(b"\0")
        print("reset", fails(take, rude, 1), take(rude, 1), fails(rude.send, b"x"))
    with socket.create_connection((HOST, 7)) as deaf:
        deaf.shutdown(socket.SHUT_RD)
        print("deaf", take(deaf, 1))

with socket.create_connection((HOST, 27)) as rude:
    print("blocked writer", fails(rude.sendall, bytes(64 << 20)) in ("ECONNRESET", "EPIPE"))

with socket.socket(type=socket.SOCK_DGRAM) as udp:
    for message in b"one", b"", b"x" * 60000:
        udp.sendto(message, (HOST, 7))
        print("datagram", wait(udp, select.EPOLLIN), udp.recvfrom(65536) == (message, (HOST, 7)))
    udp.connect((HOST, 1))
    udp.send(b"anyone?")
    print("nobody", udp.getsockname()[0], fails(udp.recv, 1))
