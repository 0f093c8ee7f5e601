"""Replicas of `nibmul serve` under Ray Serve, which places them, routes to them and replaces them.

    pip install 'ray[serve]' httpx
    serve run examples.ray_serve:build model=/models/granite.gguf memory_mib=1024 replicas=2

Ray's port 8000 then has all of nibmul's routes. The program and the model must be on every node.
If clients call it by another name than localhost, add flags="--allow-host NAME".
An answer fails if its replica dies; later requests go to the others.
"""

import asyncio
import os
import re
import subprocess
import threading
from collections.abc import AsyncIterator
from typing import Any

import httpx
from ray import serve
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

# The replica's own Python process, which `--memory` does not cover.
PYTHON_MIB = 200
# Host and Origin go along, so that nibmul's checks of them still apply.
REQUEST_HEADERS = ("authorization", "x-api-key", "host", "origin", "access-control-request-headers")
HOP_HEADERS = ("connection", "content-length", "date", "transfer-encoding")


class Replica:
    """One nibmul process on a port of its own, and a pipe to it."""

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(
            [*command, "--port", "0"], stderr=subprocess.PIPE, text=True
        )
        said = ""
        for line in self.process.stderr or []:
            if address := re.match(r"listening on (\S+)", line):
                self.client = httpx.AsyncClient(base_url=address[1], timeout=None, trust_env=False)
                threading.Thread(target=self.end_with_nibmul, daemon=True).start()
                return
            said += line
        raise RuntimeError(f"nibmul did not start: {said}")

    async def __call__(self, request: Request) -> Response:
        headers = {
            name: request.headers[name] for name in REQUEST_HEADERS if name in request.headers
        }
        forwarded = self.client.build_request(
            request.method, request.url.path, headers=headers, content=request.stream()
        )
        reply = await self.client.send(forwarded, stream=True)

        async def body() -> AsyncIterator[bytes]:
            # Closing the connection is what stops nibmul's work for a client that left.
            try:
                async for chunk in reply.aiter_raw():
                    yield chunk
            finally:
                await asyncio.shield(reply.aclose())

        kept = {name: value for name, value in reply.headers.items() if name not in HOP_HEADERS}
        return StreamingResponse(body(), reply.status_code, kept)

    def end_with_nibmul(self) -> None:
        """Ray routes around a dead replica at once, but around a sick one only after a while."""
        self.process.communicate()
        os._exit(1)

    def __del__(self) -> None:
        self.process.kill()


def build(arguments: dict[str, str]) -> Any:
    """Takes model and memory_mib; and maybe replicas, threads, parallel, nibmul and more flags."""
    memory_mib = int(arguments["memory_mib"])
    threads, parallel = int(arguments.get("threads", 1)), int(arguments.get("parallel", 4))
    command = [arguments.get("nibmul", "nibmul"), "serve", arguments["model"]]
    command += [
        "--memory",
        f"{memory_mib}M",
        "--threads",
        str(threads),
        "--parallel",
        str(parallel),
    ]
    deployment = serve.deployment(
        Replica,
        num_replicas=int(arguments.get("replicas", 2)),
        # The budget is hard, so Ray can fill a node by it.
        ray_actor_options={"num_cpus": threads, "memory": (memory_mib + PYTHON_MIB) << 20},
        # Any more wait in Ray, for whichever replica is free first.
        max_ongoing_requests=parallel,
        max_queued_requests=64,
    )
    return deployment.bind(command + arguments.get("flags", "").split())
