"""Echoes on port 80 of the given address, until its input ends."""
import resource
import selectors
import socket
import sys

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
listener = socket.create_server((sys.argv[1], 80), family=family)
selector = selectors.DefaultSelector()
selector.register(listener, selectors.EVENT_READ)
selector.register(sys.stdin, selectors.EVENT_READ)
print("ready", flush=True)
while True:
    for (source, *_), _ in selector.select():
        if source is sys.stdin:
            sys.exit()
        elif source is listener:
            selector.register(listener.accept()[0], selectors.EVENT_READ)
        elif data := source.recv(65536):
            source.sendall(data)
        else:
            selector.unregister(source)
            source.close()
