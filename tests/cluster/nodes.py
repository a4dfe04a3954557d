"""A real Ray cluster on loopback, with token authentication, whose nodes a test starts and kills."""

import contextlib
import secrets
import site
import sysconfig
import venv
from pathlib import Path

from sweeps.cluster.settings import LOOPBACK_ONLY
from tests.faults.project import marked_processes, wait_until
from tests.faults.servers import free_port, running
from tests.support import command_environment

NODE_MARK = "STABILITY_TEST_NODE"


class RayCluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.token = folder, secrets.token_hex(32)
        self.address, self._dashboard_port = f"127.0.0.1:{free_port()}", free_port()
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"
        self._id = secrets.token_hex(8)
        # Ray copies a node's environment to install requirements, so the nodes get a tiny one that sees ours.
        self.python = folder / "python" / "bin" / "python"
        venv.create(folder / "python", symlinks=True)
        packages = sysconfig.get_path("purelib", vars={"base": folder / "python"})
        Path(packages, "ours.pth").write_text("\n".join(site.getsitepackages()))

    def start_head(self, *, dashboard):
        options = [f"--include-dashboard={dashboard}", f"--dashboard-port={self._dashboard_port}"]
        options.append(f"--ray-client-server-port={free_port()}")
        return self._start("head", ["--head", f"--port={self.address.rpartition(':')[2]}", "--num-cpus=0", *options])

    def start_node(self, name, *, cpus=1, gpus=0):
        return self._start(name, [f"--address={self.address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"])

    def _start(self, name, options):
        env = command_environment(
            PATH=f"{self.python.parent}:/usr/bin:/bin",
            RAY_AUTH_TOKEN=self.token,
            NODE_NAME=name,
            SPT_NOENV="1",
            PIP_NO_INDEX="1",
            PIP_DISABLE_PIP_VERSION_CHECK="1",
            **{NODE_MARK: self._id + name},
            **LOOPBACK_ONLY,
        )
        del env["CUDA_VISIBLE_DEVICES"]
        log = self.folder / f"{name}.log"
        self.callback(self.kill, name)
        command = [self.python, "-m", "sweeps.cluster.node", *options]
        return self.enter_context(running(command, log, env=env, ready=lambda: "--block" in log.read_text()))

    def processes(self, name):
        return marked_processes(NODE_MARK, self._id + name)

    def kill(self, name):
        """End a node as a power cut would."""

        def is_dead():
            for process in (found := self.processes(name)):
                with contextlib.suppress(Exception):
                    process.kill()
            return not found

        wait_until(is_dead, f"the end of {name}")

    @property
    def variables(self):
        return {"RAY_AUTH_TOKEN": self.token, **LOOPBACK_ONLY}
