"""Times parallel requests and a repeated prompt, as a client sees them. It needs a quiet machine.

speed.py NIBMUL MODEL.gguf [FLAG...]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from harness import post, prompt_of, serving, stream

ROUNDS = 5
TOKENS = 96
# Different texts choose different experts, as real requests do.
PROMPTS = [
    "The history of the Roman Empire begins",
    "def parse_config(path):",
    "A recipe for lentil soup:",
    "Pour comprendre la photosynthèse, il faut",
]


def tokens_per_second(address: str, clients: int) -> float:
    """Of all the prompts, prefill included, with so many under way at once."""

    def complete(prompt: str) -> int:
        body = {"prompt": prompt, "n_predict": TOKENS, "seed": 1, "ignore_eos": True}
        return int(post(f"{address}/completion", body)["tokens_predicted"])

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(complete, PROMPTS)) / (time.perf_counter() - start)


def first_token(address: str, prompt: str) -> tuple[float, float]:
    """The milliseconds to the first token of a repeated prompt, and of a step after it."""
    options = {"num_predict": 33, "seed": 1, "ignore_eos": True}
    body = {"model": "any", "prompt": prompt, "options": options}
    stream(f"{address}/api/generate", body | {"options": {"num_predict": 1}})
    events, times = stream(f"{address}/api/generate", body)
    assert events[-1]["prompt_eval_cached_count"] == 536
    return 1e3 * times[0], events[-1]["eval_duration"] / 32e6


def main(nibmul: str, *arguments: str) -> None:
    rows = []
    with serving(nibmul, *arguments, "--parallel", "4") as address:
        prompt = prompt_of(address, 537)
        tokens_per_second(address, 4)
        print("one t/s  four t/s     ratio  first ms   step ms     steps")
        for _ in range(ROUNDS):
            one, four = tokens_per_second(address, 1), tokens_per_second(address, 4)
            first, step = first_token(address, prompt)
            rows.append([one, four, four / one, first, step, first / step])
            print(*(f"{value:7.2f}" for value in rows[-1]), sep="   ", flush=True)
    print(*(f"{median(column):7.2f}" for column in zip(*rows)), "median", sep="   ")


if __name__ == "__main__":
    main(*sys.argv[1:])
