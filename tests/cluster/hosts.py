"""The hosts that `on-two-hosts` makes, and a Ray cluster on them."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from support.serving import Server, wait_until

ADDRESSES = {"head": "10.77.0.1", "worker": "10.77.0.2"}
PATIENCE = 240  # seconds; it only keeps a failure from hanging
_BIN = Path(sys.executable).parent
_GCS = f"{ADDRESSES['head']}:6379"
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "GLOO_SOCKET_IFNAME": "eth0"}
_ENVIRONMENT |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # for this cluster alone
# By default Ray gives up on a proxy that takes 15 seconds to start, as one does on a busy machine.
_ENVIRONMENT |= {f"RAY_SERVE_PROXY_{name}_CHECK_TIMEOUT_S": str(PATIENCE) for name in ("READY", "HEALTH")}


def on(host):
    """The start of a command that runs there."""
    return ["ip", "netns", "exec", host, "env", *(f"{name}={value}" for name, value in _ENVIRONMENT.items())]


def require_isolation():
    """Ray looks around the network when it starts."""
    assert os.environ.get("TOKENLEAP_TWO_HOSTS"), "run tests/cluster/check"
    for host in ADDRESSES:
        routes = subprocess.check_output(["ip", "-n", host, "route"], text=True).splitlines()
        assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]


def processes(host, title=""):
    """Those on the host whose command line starts with `title`."""
    found = []
    for pid in subprocess.check_output(["ip", "netns", "pids", host], text=True).split():
        with suppress(psutil.Error):
            if " ".join((process := psutil.Process(int(pid))).cmdline()).startswith(title):
                found.append(process)
    return found


def log_of(process):
    """What a process of Ray's has written to its standard error."""
    return Path(f"/proc/{process.pid}/fd/2").read_text()


def kill_all(host):
    while doomed := processes(host):
        for process in doomed:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


def start_node(host):
    """It offers one CPU, and so has room for one replica."""
    role = ["--head", "--include-dashboard=false"] if host == "head" else [f"--address={_GCS}"]
    sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={100 << 20}"]
    command = [_BIN / "ray", "start", *role, *sizes, f"--node-ip-address={ADDRESSES[host]}", "--disable-usage-stats"]
    subprocess.run([*on(host), *command], check=True, timeout=PATIENCE, stdout=sys.stderr)


def serve(*arguments):
    """Runs Ray's `serve` command on the head."""
    command = [*on("head"), _BIN / "serve", arguments[0], "--address", _GCS, *arguments[1:]]
    subprocess.run(command, check=True, timeout=PATIENCE, stdout=sys.stderr)


def deploy(**arguments):
    serve("run", "--non-blocking", "tokenleap.ray:app", *(f"{name}={value}" for name, value in arguments.items()))


def wait_for_replicas(server, count):
    wait_until(lambda: server.metric("replicas"), count, PATIENCE)


@contextmanager
def ray_cluster(**arguments):
    """Yields the application's server, as a client beside the hosts reaches it."""
    require_isolation()
    try:
        for host in ADDRESSES:
            start_node(host)
        serve("start", "--http-host", ADDRESSES["head"], "--proxy-location", "HeadOnly")
        deploy(**arguments)
        yield Server(8000, host=ADDRESSES["head"], key=arguments.get("api_key"))
    finally:
        for host in ADDRESSES:
            kill_all(host)
