"""Starts `nibmul serve`, and makes the calls that the checks share."""

import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Json = dict[str, Any]
# A proxy in the environment must not get calls to loopback.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(nibmul: str, *arguments: str) -> Iterator[str]:
    """Gives the address of a server that lives as long as the block."""
    command = [nibmul, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            line = next((it for it in server.stderr if not it.startswith("warning: ")), "")
            address = re.match(r"listening on (\S+)", line)
            assert address, line
            yield address[1]
        finally:
            server.kill()


def get(url: str) -> str:
    with OPENER.open(url) as reply:
        return str(reply.read().decode())


def post(url: str, body: Json) -> Json:
    with OPENER.open(url, json.dumps(body).encode()) as reply:
        return dict(json.load(reply))


def stream(url: str, body: Json) -> tuple[list[Json], list[float]]:
    """The events of a streamed answer, and the seconds from the call to each."""
    events, times, start = [], [], time.perf_counter()
    with OPENER.open(url, json.dumps(body | {"stream": True}).encode()) as reply:
        for line in filter(bytes.strip, reply):
            times.append(time.perf_counter() - start)
            events.append(json.loads(line.removeprefix(b"data: ")))
    return events, times


def metric(address: str, name: str) -> float:
    found = re.search(rf"^{name} (\S+)$", get(f"{address}/metrics"), re.MULTILINE)
    assert found, name
    return float(found[1])


def prompt_of(address: str, tokens: int) -> str:
    """A question that the chat template makes exactly so many tokens long."""
    question = "Write a very long story about a lighthouse, with this word in it:"
    message = {"role": "user", "content": question}
    text = post(f"{address}/apply-template", {"messages": [message]})["prompt"]
    counted = post(f"{address}/tokenize", {"content": text, "add_special": True})
    return question + " sea" * (tokens - len(counted["tokens"]))
