"""Answers the stand-in's compiler and clock, from any process, on a Unix socket of its own.

A request is a line of words and then some bytes. The reply is "ok " and an answer, or an error.
"""

import socketserver
import threading
from pathlib import Path

from tests.stand_in.embedding import embed


class Service(socketserver.UnixStreamServer):
    request_queue_size = 64

    def __init__(self, path):
        super().__init__(str(path), _Handler)
        self.clock = None
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def answer(self, words, body):
        match words:
            case ["embed"]:
                return embed(*map(Path, body.decode().split("\0")))
            case ["launch", device, *addresses]:
                text, _, values = body.partition(b"\0")
                return self.clock.launch(device, tuple(map(int, addresses)), text.decode(), values)
            case ["replace", device, address, size]:
                return self.clock.replace(device, int(address), int(size))
        raise ValueError(f"there is no request {words}")


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        words = self.rfile.readline().decode().split()
        try:
            reply = f"ok {self.server.answer(words, self.rfile.read())}"
        except Exception as error:
            reply = repr(error)
        self.wfile.write(reply.encode())
