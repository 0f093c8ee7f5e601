"""Coding agents, against a tiny model that recites a tool call and then an answer.

    agents.py NIBMUL QWEN3_TEMPLATE.jinja [--aider PATH] [--codex PATH] [--claude PATH]

Each agent runs in an empty folder that is also its home, with telemetry and update checks off. It
passes if its tool wrote a file there and it printed the model's answer. Needs `gguf` and `numpy`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Json, serving
from reciter import write_reciter

KEY, ANSWER, COMMAND = "a-key", "All is done.", "echo written > proof.txt"
# The prompt's last token chooses the script: the call, or after a result the answer.
CHOOSER = "{{ '<|again|>' if messages | selectattr('role', 'eq', 'tool') | list else '<|first|>' }}"


@contextmanager
def reciting(args: argparse.Namespace, first: str) -> Iterator[tuple[str, Path]]:
    """Gives a server's address, and an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        model, home = Path(folder) / "reciter.gguf", Path(folder) / "home"
        home.mkdir()
        scripts = [["<|first|>", "<think>", "A thought.", "</think>", first], ["<|again|>", ANSWER]]
        write_reciter(model, args.template.read_text(encoding="utf-8") + CHOOSER, scripts)
        # Each byte of a prompt is a token of this model.
        flags = ["--device", "cpu", "--api-key", KEY, "--ctx", "200000", "--parallel", "2"]
        with serving(args.nibmul, str(model), *flags) as address:
            yield address, home


def call(name: str, arguments: Json) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def run(home: Path, command: list[str], variables: dict[str, str]) -> None:
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1", **variables}
    done = subprocess.run(
        command,
        cwd=home,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    proof, said = home / "proof.txt", done.stdout[-3000:] + done.stderr[-3000:]
    assert done.returncode == 0 and ANSWER in done.stdout, said
    assert proof.exists() and proof.read_text() == "written\n", said


def aider(args: argparse.Namespace) -> None:
    for prefix in ("openai", "ollama_chat", "ollama"):
        with reciting(args, f"{ANSWER}\n\nproof.txt\n```\nwritten\n```\n") as (address, home):
            # Without a list of prices of its own, aider would download one.
            prices = home / ".aider/caches/model_prices_and_context_window.json"
            prices.parent.mkdir(parents=True)
            prices.write_text('{"none": {}}')
            quiet = (
                "--no-analytics --no-check-update --no-show-release-notes --no-show-model-warnings"
            )
            command = [args.aider, "--model", f"{prefix}/reciter", *quiet.split(), "--yes-always"]
            variables = {
                "OPENAI_API_BASE": f"{address}/v1",
                "OPENAI_API_KEY": KEY,
                "OLLAMA_API_BASE": address,
                "OLLAMA_API_KEY": KEY,
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            }
            run(home, [*command, "--message", "Write it.", "proof.txt"], variables)


def codex(args: argparse.Namespace) -> None:
    with reciting(args, call("exec_command", {"cmd": COMMAND})) as (address, home):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            f"""model = "reciter"
model_provider = "nibmul"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false
[model_providers.nibmul]
name = "nibmul"
base_url = "{address}/v1"
env_key = "NIBMUL_API_KEY"
"""
        )
        command = [
            args.codex,
            "exec",
            "--skip-git-repo-check",
            "-s",
            "workspace-write",
            "Write it.",
        ]
        run(home, command, {"NIBMUL_API_KEY": KEY})


def claude(args: argparse.Namespace) -> None:
    with reciting(args, call("Bash", {"command": COMMAND})) as (address, home):
        variables = {
            "ANTHROPIC_BASE_URL": address,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_TELEMETRY": "1",
        }
        allowed = ["--permission-mode", "acceptEdits", "--allowedTools", "Bash(echo *)"]
        run(home, [args.claude, "-p", "Write it.", "--model", "reciter", *allowed], variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul")
    parser.add_argument("template", type=Path, help="Qwen3's chat template")
    agents = [aider, codex, claude]
    for agent in agents:
        parser.add_argument(f"--{agent.__name__}", metavar="PATH", help="the agent's program")
    args = parser.parse_args()
    chosen = [agent for agent in agents if getattr(args, agent.__name__)]
    if not chosen:
        parser.error("name at least one agent")
    for agent in chosen:
        agent(args)
        print(f"  {agent.__name__}", flush=True)


if __name__ == "__main__":
    main()
