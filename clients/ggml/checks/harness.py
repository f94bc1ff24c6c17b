"""Starts Ork's programs, and llama.cpp's with and without them.

Ork's are those of the release build, or those in the folder that ORK_BINARIES names.
"""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

RELEASE = Path(
    os.environ.get("ORK_BINARIES") or Path(__file__).resolve().parents[3] / "target/release"
)
CLIENT = RELEASE / "ork-client"
PLUGIN = RELEASE / "libggml_ork.so"
TIMEOUT_SECONDS = 600

Words = Sequence[str | int | Path]


def execute(
    command: Words, check: bool = True, **variables: str
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end, with `variables` added to its environment."""
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=TIMEOUT_SECONDS,
    )
    assert done.returncode == 0 or not check, f"{command} failed:\n{done.stderr[-4000:]}"
    return done


def compile_against(
    prefix: Path, name: str, folder: Path, strict: bool = True, libraries: Sequence[str] = ()
) -> Path:
    """Builds one of the checks' C programs with the llama.cpp in `prefix`/include and /lib."""
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fanalyzer"] if strict else []
    # Newer builds deprecate the only way to decode that older ones have.
    flags.append("-Wno-deprecated-declarations")
    if "enum llama_load_mode" in (prefix / "include/llama.h").read_text(encoding="utf-8"):
        flags.append("-DHAS_LOAD_MODE")
    linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-pthread"]
    linking += [f"-l{library}" for library in ["llama", "ggml", "ggml-base", *libraries]]
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    execute(["cc", *flags, "-isystem", prefix / "include", source, *linking, "-o", program])
    return program


def wait_until(ready: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while not ready():
        assert process.poll() is None, f"{process.args!r} ended"
        assert time.monotonic() < deadline, f"{process.args!r} did not start"
        time.sleep(0.02)


def proportional_size(pid: int) -> int:
    """The PSS of a process and its children, in bytes."""
    process = Path(f"/proc/{pid}")
    own = int(re.findall(r"^Pss:\s+(\d+)", (process / "smaps_rollup").read_text(), re.M)[0]) << 10
    children = (process / f"task/{pid}/children").read_text().split()
    return own + sum(proportional_size(int(child)) for child in children)


@dataclass(frozen=True)
class Outcome:
    """What a program printed under `ork-client run`, and that command's report."""

    stdout: str
    stderr: str
    report: dict[str, Any]

    @property
    def products(self) -> int:
        return int(sum(self.report["ops"].values()))

    @property
    def messages(self) -> list[str]:
        return plugin_messages(self.stderr)


def plugin_messages(log: str) -> list[str]:
    """The plug-in's lines, but for the one that each model gets.

    A line may begin after the dots that llama.cpp prints as it loads.
    """
    return re.findall(r"\bork: (?!took ).*", log)


def announcements(log: str) -> list[str]:
    """The lines in which a plug-in says that it has taken a model."""
    return re.findall(r"\bork: took .*", log)


def through_ork(options: Words, program: Words, **variables: str) -> Outcome:
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        done = execute(
            [CLIENT, "run", *options, "--report", report, "--", *program], True, **variables
        )
        return Outcome(done.stdout, done.stderr, json.loads(report.read_text()))


class Daemon:
    """An `ork-daemon` whose socket and configuration are in `folder`."""

    def __init__(
        self, folder: Path, configuration: str = "", flags: Sequence[str] = (), quiet: bool = True
    ) -> None:
        self.flags, self.log = flags, subprocess.DEVNULL if quiet else None
        self.socket, self.configuration = folder / "ork.sock", folder / "ork.toml"
        self.options: Words = ["--socket", self.socket]
        self.configuration.write_text(configuration)

    def __enter__(self) -> "Daemon":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        options = [f"--config={self.configuration}", f"--socket={self.socket}", *self.flags]
        self.process = subprocess.Popen([RELEASE / "ork-daemon", *options], stderr=self.log)
        status = [CLIENT, *self.options, "status"]
        wait_until(lambda: execute(status, check=False).returncode == 0, self.process)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.start()

    def products(self) -> int:
        return int(sum(backend["ops"] for backend in self.status()["backends"]))

    def status(self) -> Any:
        return json.loads(execute([CLIENT, *self.options, "status", "--json"]).stdout)


@dataclass(frozen=True)
class Server:
    """A running llama-server or whisper-server."""

    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def ask(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        return self._request(path, data, "application/json")

    def transcribe(self, recording: Path) -> str:
        header = b'--part\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
        form = header + recording.read_bytes() + b"\r\n--part--\r\n"
        return str(self._request("/inference", form, "multipart/form-data; boundary=part")["text"])

    def _request(self, path: str, data: bytes | None, kind: str) -> Any:
        request = Request(f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": kind})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)

    def chat(self, question: str, tokens: int = 12) -> str:
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "cache_prompt": False}
        return str(self.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"])

    def is_up(self) -> bool:
        try:
            return bool(self.ask("/health")["status"] == "ok")
        except OSError:
            return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(command: Words) -> Iterator[Server]:
    """Runs a command that ends in a server's options, on a free loopback port."""
    port = free_port()
    words = [str(word) for word in [*command, "--host", "127.0.0.1", "--port", port]]
    with TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            server = Server(process, port, Path(log.name))
            wait_until(server.is_up, process)
            yield server
        finally:
            process.terminate()
            process.wait()
