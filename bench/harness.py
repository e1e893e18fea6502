"""What the benchmarks share: a private network, an agent process, a light HTTP client."""

import contextlib
import ctypes
import fcntl
import json
import math
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Json = Any
now = time.perf_counter
HTTP_PORT = 4646  # RPC is +1, gossip +2; fixed ports are safe in a private network
LIBC = ctypes.CDLL(None)


class Failure(Exception):
    """The system under test gave a wrong answer, or none in time."""


def isolate() -> None:
    """Re-exec in a new network namespace and bring loopback up. There is no way to skip it."""
    mine = os.readlink("/proc/self/ns/net")
    outer = os.environ.get("BENCH_OUTER_NETNS")
    if outer in (None, mine):
        user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
        os.execvpe(
            "unshare", ["unshare", *user, "--net", sys.executable, *sys.argv], dict(os.environ, BENCH_OUTER_NETNS=mine)
        )
    get_flags, set_flags, up = 0x8913, 0x8914, 1
    with socket.socket() as s:
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(s, get_flags, struct.pack("16s24x", name.encode()))
            if name != "lo" and struct.unpack_from("16xH", reply)[0] & up:
                sys.exit(f"interface {name} is up: this is not a loopback-only namespace")
        fcntl.ioctl(s, set_flags, struct.pack("16sH22x", b"lo", up))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that clean-up runs


def binary(system: str) -> str:
    variable = f"{system.upper()}_BIN"
    path = shutil.which(os.environ.get(variable) or system)
    if not path:
        sys.exit(f"no {system} binary: set ${variable} or put it on PATH")
    return os.path.abspath(path)


@contextlib.contextmanager
def workdir(keep: bool = False) -> Iterator[str]:
    path = tempfile.mkdtemp(prefix="bench-")
    try:
        if subprocess.check_output(["stat", "-fc", "%T", path], text=True).strip() in ("tmpfs", "ramfs"):
            sys.exit(f"{path} is in memory, where fsync is free: point $TMPDIR at a disk")
        yield path
    finally:
        if keep:
            print(f"kept {path}", file=sys.stderr)
        else:
            shutil.rmtree(path, ignore_errors=True)


def machine() -> dict[str, float]:
    """What a reader needs before comparing figures from two machines."""
    with workdir() as d, open(f"{d}/probe", "wb", buffering=0) as f:
        times = []
        for _ in range(30):
            f.write(bytes(4096))
            start = now()
            os.fdatasync(f.fileno())
            times.append(now() - start)
    return {"cores": len(os.sched_getaffinity(0)), "fsync_ms": round(percentile(times, 50) * 1e3, 2)}


def percentile(values: Sequence[float], p: float) -> float:
    return sorted(values)[math.ceil(len(values) * p / 100) - 1]


def proc_mib(pid: int, file: str, field: str) -> float:
    with open(f"/proc/{pid}/{file}") as f:
        return next(int(line.split()[1]) for line in f if line.startswith(field + ":")) / 1024


def until(what: str, check: Callable[[], Any], timeout: float = 60, pause: float = 0.005) -> Any:
    """Call check() until it is truthy; errors count as 'not yet'."""
    deadline, last = now() + timeout, None
    while now() < deadline:
        try:
            if value := check():
                return value
        except (OSError, Failure) as error:
            last = error
        time.sleep(pause)
    raise Failure(f"waited {timeout} s for {what}" + (f" (last error: {last})" if last else ""))


CONFIG = """\
name                 = "{name}"
data_dir             = "{data}"
bind_addr            = "127.0.0.1"
log_level            = "WARN"
disable_update_check = true
ports {{
  http = {http}
  rpc  = {rpc}
  serf = {serf}
}}
advertise {{
  http = "127.0.0.1:{http}"
  rpc  = "127.0.0.1:{rpc}"
  serf = "127.0.0.1:{serf}"
}}
consul {{
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}}
"""


class Agent:
    """One `BIN agent -config FILE` process. `role` is the HCL for its server or client part."""

    def __init__(self, exe: str, directory: str, name: str, role: str, port: int = HTTP_PORT) -> None:
        self.exe, self.name, self.port = exe, name, port
        self.data, self.config, self.log = (f"{directory}/{name}{x}" for x in ("", ".hcl", ".log"))
        self.configure(role)

    def configure(self, role: str) -> None:
        ports = {"http": self.port, "rpc": self.port + 1, "serf": self.port + 2}
        with open(self.config, "w") as f:
            f.write(CONFIG.format(name=self.name, data=self.data, **ports) + role)

    def start(self) -> "Agent":
        self.api = Api(self.port)
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                [self.exe, "agent", "-config", self.config],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=dict(
                    os.environ, DOCKER_HOST=f"unix://{self.data}-no-docker"
                ),  # Nomad dials Docker even with the driver off
                preexec_fn=lambda: LIBC.prctl(1, signal.SIGKILL),
            )  # PR_SET_PDEATHSIG: never outlive us
        self.pid = self.process.pid
        return self

    __enter__ = start

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.kill()
        if kind:
            with open(self.log, errors="replace") as f:
                print(f"--- end of {self.log}\n" + "".join(f.readlines()[-8:]), file=sys.stderr)

    def wait(self, what: str, check: Callable[[], Any], timeout: float = 60) -> Any:
        """Like until(), but gives up at once when the agent has exited."""
        value = until(what, lambda: self.process.poll() is not None or check(), timeout)
        if self.process.poll() is not None:
            raise Failure(f"agent exited with {self.process.returncode} before {what}")
        return value

    def cpu_seconds(self) -> float:
        return time.clock_gettime((~self.pid << 3) | 2)  # that process's CPU clock, all threads

    def disk_bytes(self) -> int:
        """Blocks in use, so that a sparse preallocated file is not held against its owner."""
        total = 0
        for root, _, files in os.walk(self.data):
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    total += os.lstat(f"{root}/{name}").st_blocks * 512
        return total


def request(method: str, path: str, body: bytes = b"") -> bytes:
    return (
        f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode() + body


class Api:
    """One keep-alive connection. http.client would add half a millisecond to each latency sample."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.socket: socket.socket | None = None

    def exchange(self, data: bytes) -> tuple[int, bytes]:
        if not self.socket:
            self.socket = socket.create_connection(("127.0.0.1", self.port), timeout=300)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.stream = self.socket.makefile("rb")
        self.socket.sendall(data)
        status, headers = int(self.stream.readline()[9:12]), {}
        chunks: list[bytes] = []
        while line := self.stream.readline().strip():
            name, _, value = line.partition(b":")
            headers[name.lower()] = value
        self.index = int(headers.get(b"x-nomad-index", 0))
        if b"content-length" in headers:
            return status, self.stream.read(int(headers[b"content-length"]))
        while not chunks or chunks[-1]:
            chunks.append(self.stream.read(int(self.stream.readline(), 16)))
            self.stream.readline()
        return status, b"".join(chunks)

    def call(self, method: str, path: str, body: Json = b"") -> Json:
        try:
            status, data = self.exchange(
                request(method, path, body if isinstance(body, bytes) else json.dumps(body).encode())
            )
            if status != 200:
                raise Failure(f"{method} {path}: {status} {data[:300]!r}")
            return json.loads(data) if data else None
        except (OSError, ValueError) as error:
            self.socket = None
            raise Failure(f"{method} {path}: {error!r}") from None

    def get(self, path: str) -> Json:
        return self.call("GET", path)

    def watch(self, path: str, done: Callable[[Json], Any], deadline: float) -> Json:
        """Follow one object with blocking queries until done(object)."""
        value = self.get(path)
        while not done(value):
            if now() > deadline:
                raise Failure(f"timed out watching {path}: {json.dumps(value)[:400]}")
            value = self.get(f"{path}?index={self.index}&wait=1s")
        return value


def whole_reply(data: bytes) -> bool:
    head, found, body = data.partition(b"\r\n\r\n")
    if not found:
        return False
    _, found, rest = head.lower().partition(b"\r\ncontent-length:")
    return len(body) >= int(rest.split(b"\r", 1)[0]) if found else body.endswith(b"0\r\n\r\n")


def send_all(port: int, requests: Sequence[bytes], connections: int, timeout: float) -> float:
    """Send ready-made requests, one in flight per connection. Returns when the first was sent."""
    with contextlib.ExitStack() as stack:
        poller, sockets, todo = stack.enter_context(select.epoll()), {}, iter(requests)
        partial: dict[int, bytes] = {}
        for _ in range(min(connections, len(requests))):
            s = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(s, select.EPOLLIN)
            sockets[s.fileno()] = s
        start, unanswered = now(), len(requests)
        for s in sockets.values():
            s.sendall(next(todo))
        while unanswered:
            if now() > start + timeout:
                raise Failure(f"{unanswered} submissions unanswered after {timeout} s")
            for fd, _ in poller.poll(1):
                if not (chunk := sockets[fd].recv(65536)):
                    raise Failure("the server closed a submitting connection")
                data = partial.pop(fd, b"") + chunk
                if not whole_reply(data):
                    partial[fd] = data
                    continue
                if data[9:12] != b"200":
                    raise Failure(f"submission refused: {data[:600]!r}")
                unanswered -= 1
                if following := next(todo, None):
                    sockets[fd].sendall(following)
        return start
