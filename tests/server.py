"""A metrics server on loopback that can be told to misbehave."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server:
    """`answer(path)` gives a status, (status, headers), "hang" or "drop". Only a 200 stores the body."""

    def __init__(self, answer=lambda path: 200):
        self.answer, self.port = answer, 0
        self.requests, self.stored = [], []
        self.start()

    def start(self):
        server, released = self, threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                key = self.headers["Authorization"]
                server.requests.append((time.monotonic(), self.path, key))
                server.latest_body = body
                answer = server.answer(self.path)
                if answer == "hang":
                    released.wait()
                if answer in ("hang", "drop"):
                    return
                status, headers = answer if isinstance(answer, tuple) else (answer, {})
                if status == 200:
                    server.stored.append((self.path, body))
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(f"you sent {key}".encode())

            def log_message(self, *_):
                pass

        self._released, self._http = released, ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}/api"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._released.set()
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, suffix):
        return [body for path, body in self.stored if path.endswith(suffix)]

    def points(self):
        return sorted((p["step"], p["name"], p["value"]) for body in self.bodies("/ingest") for p in body["metrics"])


def points_of(folder):
    """What a server should hold of a run."""
    with open(f"{folder}/metrics.jsonl") as file:
        rows = [json.loads(line) for line in file]
    return sorted((row["step"], name, row[name]) for row in rows for name in row.keys() - {"step", "time"})
