"""Many mixed clients, at the smallest budget and at 4G. Each answer must be the one given alone.

    load.py NIBMUL MODEL.gguf [--requests 3000] [--clients 96]

The clients read whole answers, stream, leave early, read slowly and ask for schemas, on every
protocol. Only the smallest budget may refuse a request, and neither budget may be exceeded.
"""

import argparse
import json
import random
import subprocess
import time
import urllib.error
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import OPENER, Json, metric, serving

SCHEMAS: list[Json] = [
    {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    {"type": "string", "minLength": 400, "maxLength": 500},
]
TEXT_KEYS = {"content", "text", "response", "reasoning_content", "thinking", "delta", "embedding"}


def requests(tokens: int) -> list[tuple[str, Json]]:
    """Each route, with prompts that share their beginnings."""
    cases: list[tuple[str, Json]] = []
    for number in range(12):
        prompt = f"Rule {number % 2} is to be brief. " * 4 + f"Say {number} words."
        messages = [{"role": "user", "content": prompt}]
        common: Json = {"seed": number, "max_tokens": tokens + number % 3}
        if number % 3 == 0:
            common["json_schema"] = SCHEMAS[number % 2]
        cases += [
            ("/completion", common | {"prompt": prompt, "n_probs": 20 * (number % 2)}),
            ("/v1/chat/completions", common | {"messages": messages}),
            ("/v1/responses", common | {"input": prompt}),
            ("/v1/messages", common | {"messages": messages, "unknown": "x" * 10_000 * number}),
            ("/api/chat", {"model": "any", "messages": messages, "options": common}),
        ]
    return [*cases, ("/v1/embeddings", {"input": ["one", "two"], "encoding_format": "base64"})]


def texts(value: Any) -> str:
    """All the text of an answer or an event, whichever its protocol."""
    if isinstance(value, list):
        return "".join(map(texts, value))
    if not isinstance(value, dict):
        return ""
    assert not value.get("error"), value
    pairs = value.items()
    return "".join(
        it if key in TEXT_KEYS and isinstance(it, str) else texts(it) for key, it in pairs
    )


def ask(address: str, route: str, body: Json, manner: str) -> str:
    data, events = json.dumps(body | {"stream": manner != "whole"}).encode(), []
    with OPENER.open(address + route, data, timeout=600) as reply:
        for line in (line for line in reply if b"{" in line):
            events.append(json.loads(line.removeprefix(b"data: ")))
            if manner == "cancelled":
                break
            time.sleep(0.05 if manner == "slow" else 0)
    return texts(events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul")
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--clients", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=12, help="about how long each answer is")
    args = parser.parse_args()
    # A client that leaves keeps its place until the pass ends, and by then it has asked again.
    flags = [args.model, "--device", "cpu", "--parallel", "4", "--queue", str(2 * args.clients)]
    refusal = subprocess.run(
        [args.nibmul, "serve", *flags, "--port", "0", "--memory", "1M"],
        capture_output=True,
        text=True,
        check=False,
    )
    cases = requests(args.tokens)
    with serving(args.nibmul, args.model, "--device", "cpu") as address:
        alone = [{it: ask(address, *case, it) for it in ("whole", "streamed")} for case in cases]
    assert sum(bool(answers["whole"]) for answers in alone) > len(cases) / 2

    def client(address: str, number: int) -> str:
        choices = random.Random(number)
        case = choices.randrange(len(cases))
        manner = choices.choice(["whole", "streamed", "cancelled", "slow"])
        try:
            answer = ask(address, *cases[case], manner)
        except urllib.error.HTTPError as error:
            said = error.read()
            assert error.code == 503 and b"memory" in said, said
            return "refused"
        expected = alone[case]["whole" if manner == "whole" else "streamed"]
        assert expected.startswith(answer) if manner == "cancelled" else answer == expected, case
        return manner

    for budget in (refusal.stderr.split()[-1], "4G"):
        with serving(args.nibmul, *flags, "--memory", budget) as address:
            with ThreadPoolExecutor(args.clients) as pool:
                counts = Counter(pool.map(client, [address] * args.requests, range(args.requests)))
            peak = metric(address, "nibmul_peak_resident_bytes")
            print(f"--memory {budget}: peak {peak / 2**20:.1f} MiB, {dict(counts)}", flush=True)
            assert peak <= metric(address, "nibmul_budget_bytes")
            assert counts["refused"] <= (0 if budget == "4G" else args.requests / 2)


if __name__ == "__main__":
    main()
