"""Splits one model between two RPC servers on loopback, each with a daemon of its own."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from comparison import worst_error
from driver import Driver, Rows
from harness import (
    CLIENT,
    Daemon,
    Words,
    compile_against,
    free_port,
    plugin_messages,
    proportional_size,
    wait_until,
)
from measure_speed import DECODED_TOKENS, MIB, PROMPT_TOKENS, TOLERANCE

PROMPT, CONTINUATION = "The capital of France is", " Paris."
SERVERS = 2


@contextmanager
def rpc_server(command: Words, threads: int) -> Iterator[tuple[str, int]]:
    """Yields its endpoint and its process."""
    port = free_port()

    def is_up() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    words = [str(word) for word in [*command, f"127.0.0.1:{port}", threads]]
    with TemporaryFile("w+") as log:
        with subprocess.Popen(words, stdout=log, stderr=log) as process:
            try:
                wait_until(is_up, process)
                yield words[-2], process.pid
            finally:
                process.terminate()
        log.seek(0)
        assert plugin_messages(log.read()) == []


def continue_text(driver: Driver) -> Rows:
    """Checks that the likeliest tokens are the right ones, and gives their logits."""
    prompt, whole = driver.tokenize(PROMPT), driver.tokenize(PROMPT + CONTINUATION)
    rows = [driver.decode(prompt)[-1]]
    rows += [driver.decode([token])[0] for token in whole[len(prompt) : -1]]
    assert [int(row.argmax()) for row in rows] == whole[len(prompt) :]
    return np.stack(rows)


def measure(prefix: Path, model: Path, threads: int, scratch: Path) -> None:
    client = compile_against(prefix, "driver", scratch, strict=False)
    server = compile_against(prefix, "rpc_server", scratch, strict=False, libraries=["ggml-rpc"])
    size = model.stat().st_size

    def run(title: str, configuration: str | None, client_ork: Words | None = None) -> Rows:
        with ExitStack() as stack:
            daemons, servers = [], []
            for number in range(SERVERS):
                command: Words = [server]
                if configuration is not None:
                    (folder := scratch / str(number)).mkdir(exist_ok=True)
                    daemons.append(stack.enter_context(Daemon(folder, configuration)))
                    command = [CLIENT, "run", *daemons[-1].options, "--", server]
                servers.append(stack.enter_context(rpc_server(command, threads)))
            endpoints = ",".join(endpoint for endpoint, _ in servers)
            driver = stack.enter_context(
                Driver(client, model, client_ork, context=1024, rpc=endpoints)
            )
            rows = continue_text(driver)
            products = [daemon.products() for daemon in daemons]
            assert all(products)
            processes = [pid for _, pid in servers] + [each.process.pid for each in daemons]
            memory = sum(map(proportional_size, processes)) / MIB
            prompt = PROMPT_TOKENS / driver.advance(1, PROMPT_TOKENS).seconds
            decoding = DECODED_TOKENS / driver.advance(DECODED_TOKENS, 1).seconds
        assert client_ork is None or driver.outcome.products > 0
        print(
            f"{title}: the right text; products by daemon {products}; {memory:.0f} MiB;"
            f" {prompt:.0f} tokens/s in a prompt, {decoding:.0f} in decoding"
        )
        return rows

    expected, own = run("alone", None), f"cpu.threads = {threads}\n"
    for rows in [
        run("with Ork", own),
        run("with Ork and little memory", own + f"limits.memory = {size * 4 // 5}"),
        run("with Ork on the client too", own, ["--standalone"]),
    ]:
        assert worst_error(rows, expected) < TOLERANCE
