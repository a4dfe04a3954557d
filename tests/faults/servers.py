"""Real servers on loopback for the tests, and a relay that can take one off the air."""

import contextlib
import http.client
import http.server
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from types import SimpleNamespace

import pytest

from sweeps.system.processes import kill_session
from tests.faults.project import wait_until
from tests.support import command_environment

# Below the ports that the system hands out, so that Ray takes none of them before its server has started.
_PORTS = itertools.count(20000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24))
_SERVER = pytest.StashKey()


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def running(command, log, *, env=None, ready=lambda: True, pause=0.2, **options):
    """A server in a session of its own, all of which ends with the block."""
    with log.open("ab") as output:
        server = subprocess.Popen(
            list(map(str, command)),
            cwd=log.parent,
            env=env or command_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    try:

        def is_up():
            assert server.poll() is None, log.read_text()
            return ready()

        wait_until(is_up, log.stem, pause=pause)
        yield server
    finally:
        if server.poll() is None:
            server.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(10)
        kill_session(server.pid)
        server.wait()


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    """An MLflow server that keeps artifacts itself. Each package that imports this fixture gets the same one."""
    if _SERVER not in request.session.stash:
        stack = contextlib.ExitStack()
        request.session.addfinalizer(stack.close)
        request.session.stash[_SERVER] = stack.enter_context(_server(tmp_path_factory.mktemp("mlflow")))
    return request.session.stash[_SERVER]


@contextlib.contextmanager
def _server(folder):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder / "artifacts"]
    env = command_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    uri = f"http://127.0.0.1:{port}"
    with running(command, folder / "mlflow.log", env=env, ready=lambda: answers(f"{uri}/health")) as process:
        yield SimpleNamespace(port=port, uri=uri, folder=folder)
        process.kill()  # it takes seconds to end by itself


@contextlib.contextmanager
def front(server, rule):
    """The address of a proxy for the server. `rule(path, body)` may change a JSON body, or give a status and reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(sent) if sent and self.command != "PUT" else None
            if own := rule(self.path, body):
                status, reply = own[0], b"" if own[1] is None else json.dumps(own[1]).encode()
            else:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as behind:
                    sent = sent if body is None else json.dumps(body)
                    behind.request(self.command, self.path, sent, {"Content-Type": "application/json"})
                    status, reply = (response := behind.getresponse()).status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PUT = do_PATCH = answer

        def log_message(self, *_):
            """Requests are not printed."""

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def mlflow_client(uri):
    from mlflow import MlflowClient

    return MlflowClient(os.fspath(uri), registry_uri=os.fspath(uri))


def runs_in(client, experiment="stability-sweep"):
    """An experiment's parent runs and child runs."""
    found = client.get_experiment_by_name(experiment)
    runs = client.search_runs([found.experiment_id]) if found else []
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return [run for run in runs if run not in children], children


class Relay:
    """Passes connections on to a port while `mode` is "up". "silent" never answers, and "down" hangs up."""

    def __init__(self, port):
        self.mode = "up"
        self.requests = bytearray()
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._held = []
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for connection in (self._listener, *self._held):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                self._held += [client, server]
                for ends in ((client, server, self.requests), (server, client, bytearray())):
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, seen):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and self.mode != "down":
                if self.mode == "up":
                    seen += data[:1000]
                    sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
