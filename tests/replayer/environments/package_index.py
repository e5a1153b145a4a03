"""Empty wheels, and package indexes on the loopback interface that serve them."""

import hashlib
import json
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote


def write_wheel(folder, name, version, *requires):
    name = name.replace("-", "_")
    path, described = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}/__init__.py", "")
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {other}" for other in requires)]
        archive.writestr(f"{described}/METADATA", "\n".join(["Metadata-Version: 2.1", *lines]))
        archive.writestr(f"{described}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{described}/RECORD", "")
    return path


class Index(ThreadingHTTPServer):
    request_queue_size = 64
    status = None  # to answer every request with

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}/simple"
        self.files, self.downloaded = {}, []

    def add(self, name, version, *requires, uploaded="2025-01-01"):
        """As on PyPI, its metadata can be had without the wheel."""
        wheel = write_wheel(self.folder, name, version, *requires)
        with zipfile.ZipFile(wheel) as archive:
            wheel.with_suffix(".whl.metadata").write_bytes(archive.read(archive.namelist()[1]))
        listed = {"filename": wheel.name, "url": f"/{quote(wheel.name)}", "core-metadata": True}
        listed["hashes"] = {"sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
        self.files.setdefault(name, []).append(listed | ({"upload-time": f"{uploaded}T00:00:00Z"} if uploaded else {}))


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/simple/").strip("/")
        if self.server.status:
            self.send_error(self.server.status)
        elif name in self.server.files:
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.end_headers()
            self.wfile.write(json.dumps({"name": name, "files": self.server.files[name]}).encode())
        else:
            self.server.downloaded += [name] * name.endswith(".whl")
            super().do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def serving_index(folder):
    folder.mkdir()
    with Index(folder) as index:
        threading.Thread(target=index.serve_forever, args=(0.01,), daemon=True).start()
        yield index
        index.shutdown()
