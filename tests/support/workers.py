"""xdist workers on loopback that share no directory with the controller: socket servers, and sshd."""

import getpass
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import real_data
from tests.support.server import find_free_port


@contextmanager
def run_logged_server(command, log_path, ready_message, **options):
    """Start `command`, wait up to 60 seconds for `ready_message` in its log, and kill it on exit."""
    with log_path.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            deadline = time.monotonic() + 60
            while ready_message not in log_path.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def make_worker_patch_env(directory, code):
    """Return an environment in which a worker runs `code`, with `BundleParser` in scope, before pytest starts."""
    directory.mkdir(exist_ok=True)
    (directory / "tamper.py").write_text(
        f"import os\nfrom pytest_mailwoman.parsers.bundle.parser import BundleParser\n{code}"
    )
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    return {"PYTEST_PLUGINS": "tamper", "PYTHONPATH": python_path}


@contextmanager
def start_socket_worker(directory, env=None):
    """Start a worker in an empty directory, and yield its `--tx` value."""
    (directory / "empty").mkdir(parents=True)
    port = find_free_port()
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", f"127.0.0.1:{port}"]
    env = os.environ | {"MW_CACHE_DIR": str(directory / "cache")} | (env or {})
    with run_logged_server(command, directory / "log", "Entering Accept loop", cwd=directory / "empty", env=env):
        yield f"socket=127.0.0.1:{port}"


@contextmanager
def start_ssh_server(directory):
    """Start a private sshd that accepts only a newly generated key, and yield its `--tx` value."""
    sshd = real_data.require_program("sshd")
    directory.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key], check=True)
    port = find_free_port()
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nAuthorizedKeysFile {directory}/user.pub\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\nStrictModes no\nPidFile none\n"
    )
    (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {(directory / 'host.pub').read_text()}")
    (directory / "ssh_config").write_text(
        f"Host worker\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {directory}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {directory}/known_hosts\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd will not start without it
    with run_logged_server([sshd, "-D", "-e", "-f", directory / "sshd_config"], directory / "log", "Server listening"):
        yield f"ssh=worker//ssh_config={directory}/ssh_config//python={sys.executable}//chdir={directory}/empty"
