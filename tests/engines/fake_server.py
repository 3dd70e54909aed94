"""Stands in for an engine's server, which needs a GPU. With the switch on it answers twice as fast."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(BaseHTTPRequestHandler):
    def _reply(self, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()

    def do_GET(self):
        self._reply(404 if self.path == "/metrics" else 200)
        self.wfile.write(json.dumps({"data": [{"id": sys.argv[2], "root": sys.argv[2]}]}).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._reply(200 if self.path == "/v1/completions" else 404)
        for _ in range(tokens := request.get("max_tokens", 0)):
            time.sleep(0.01 if os.environ[sys.argv[1]] == "1" else 0.02)
            self.wfile.write(b'data: {"choices": [{"text": " w1"}]}\n\n')
        usage = json.dumps(
            {"choices": [] if "stream_options" in request else [{"text": ""}], "usage": {"completion_tokens": tokens}}
        )
        self.wfile.write(f"data: {usage}\n\ndata: [DONE]\n\n".encode())


if __name__ == "__main__":
    if "--broken" in sys.argv:
        sys.exit("no such flag: --broken")
    os.write(1, "a progress bar: █".encode()[:-1])
    worker = subprocess.Popen(["sleep", "600"])
    (Path(sys.argv[2]) / f"{worker.pid}.worker").write_text(" ".join(sys.argv[3:]))
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), _Handler).serve_forever()
