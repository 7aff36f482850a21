"""Real servers on 127.0.0.1, for the tests and the benchmarks."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        server.requests += 1
        server.paths.append(self.path)
        if answer := server.interfere(self):
            return self.answer(*answer)
        if server.token and not self.path.endswith(server.token):
            return self.send_error(403)
        if not os.path.isfile(path):
            return self.send_error(404)
        size = os.path.getsize(path)
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("Content-Type", server.content_type)
        self.send_header("ETag", f'"{os.stat(path).st_mtime_ns}"')
        self.end_headers()
        if end - start > server.drop_after:
            end, self.close_connection = start + server.drop_after, True
        server.sent += end - start
        with open(path, "rb") as file:
            self.connection.sendfile(file, start, end - start)


@contextmanager
def web_server(folder):
    """It lists no folders, and counts what it sends."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = server.sent = 0
        server.ranges, server.token, server.drop_after = True, None, float("inf")
        server.paths, server.content_type = [], "application/octet-stream"
        server.interfere = lambda request: None  # or a status, headers and a body to answer with
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def s3_server(folder):
    """SeaweedFS, with a bucket called `bucket`. Gives the client's options."""
    import pytest
    import s3fs

    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    keys = {"key": "dummy-key", "secret": "dummy-secret"}
    user = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
    user["credentials"] = [{"accessKey": keys["key"], "secretKey": keys["secret"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    with ExitStack() as stack:
        ports = {
            f"-{part}.port{kind}": stack.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=1000", "-volume.max=100"]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    options = keys | {"endpoint_url": f"http://127.0.0.1:{ports['-s3.port']}"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(240):
                assert server.poll() is None, (folder / "log").read_text()[-2000:]
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", ports["-s3.port"])) == 0:
                        break
                time.sleep(0.25)
            s3fs.S3FileSystem(**options).mkdir("bucket")
            yield options
        finally:
            server.kill()


class _Proxy(_Handler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection("127.0.0.1", self.server.behind)) as behind:

            def forward():
                behind.request(self.command, self.path, body, dict(self.headers))
                return behind.getresponse()

            response = self.server.policy(self, forward)
            if isinstance(response, tuple):
                status, code = response
                return self.answer(status, body=f"<Error><Code>{code}</Code></Error>".encode())
            data = response.read()
        headers = {"Content-Length": len(data)} | dict(response.getheaders())
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def s3_with_policy(options, policy):
    """`policy(request, forward)` gives the real server's response, or a status and a code."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Proxy) as server:
        server.behind, server.policy = int(options["endpoint_url"].rpartition(":")[2]), policy
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield options | {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


@contextmanager
def ftp_server(folder):
    """Gives the URL, the client's options, and a function that drops every connection."""
    import pytest

    pytest.importorskip("pyftpdlib")
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    sockets, stop = [], threading.Event()

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def on_connect(self):
            sockets.append(self.socket)

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    Handler.authorizer.add_user("user", "dummy-secret", str(folder), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield f"ftp://user:dummy-secret@127.0.0.1:{server.address[1]}", {}, partial(_drop, sockets)
    finally:
        stop.set()


@contextmanager
def sftp_server(folder):
    """Likewise."""
    import pytest

    paramiko = pytest.importorskip("paramiko")
    attributes = paramiko.SFTPAttributes.from_stat

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, user, password):
            return paramiko.AUTH_SUCCESSFUL if password == "dummy-secret" else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    def served(action):
        def method(self, path, *arguments):
            try:
                result = action(f"{folder}/{path}", *arguments)
            except OSError as error:
                return paramiko.SFTPServer.convert_errno(error.errno)
            return paramiko.SFTP_OK if result is None else result

        return method

    def handle(path, flags, _):
        opened = paramiko.SFTPHandle(flags)
        mode = "wb" if flags & os.O_WRONLY else "rb"
        opened.readfile = opened.writefile = os.fdopen(os.open(path, flags), mode)
        return opened

    class Files(paramiko.SFTPServerInterface):
        open = served(handle)
        stat = lstat = served(lambda path: attributes(os.stat(path)))
        list_folder = served(lambda path: [attributes(e.stat(), e.name) for e in os.scandir(path)])
        mkdir = served(lambda path, _: os.mkdir(path))
        remove, rmdir = served(os.remove), served(os.rmdir)
        posix_rename = served(lambda path, new: os.replace(path, f"{folder}/{new}"))

    def serve():
        with suppress(OSError):
            while True:
                sockets.append(listener.accept()[0])
                sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport = paramiko.Transport(sockets[-1])
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transport.start_server(threading.Event(), Login())

    key, sockets = paramiko.ECDSAKey.generate(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"sftp://user:dummy-secret@127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield url, {"allow_agent": False, "look_for_keys": False}, partial(_drop, sockets)
        finally:
            _drop([listener, *sockets])


def _drop(sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
