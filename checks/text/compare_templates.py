"""Holds `nibmul serve` to the stock chat templates of each family.

For each template, conversations must render as Jinja2 renders them. Then Jinja2 writes an
assistant's turn with reasoning and calls, a tiny model recites it in several cuts, and the server
must read it back, streamed or not, with and without a grammar.

Needs `pip install gguf jinja2 numpy`. Exits with 1 on any difference.
"""

import argparse
import copy
import json
import random
import re
import sys
import tempfile
import urllib.error
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import jinja2.sandbox

sys.path.insert(0, str(Path(__file__).parent.parent / "server"))
from harness import OPENER, Json, post, serving
from reciter import TAG, write_reciter

THINK = "<think>\n{}\n</think>\n\n"


@dataclass
class Family:
    template: str
    # The calls of a turn begin with this.
    first_tag: str | None
    reasoning: str | None = None
    calls: int = 2


FAMILIES = [
    Family(
        "openai-gpt-oss-120b",
        " to=",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        1,
    ),
    Family("google-gemma-4-31B-it", "<|tool_call>", "<|channel>thought\n{}<channel|>"),
    Family("google-gemma-2-2b-it", None),
    Family("Qwen-Qwen3-0.6B", "<tool_call>", THINK),
    Family("Qwen3.5-4B", "<tool_call>", THINK),
    Family("Qwen3-Coder", "<tool_call>"),
    Family("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "<tool_call>", THINK),
    Family("GLM-4.6", "<tool_call>", "\n<think>{}</think>\n"),
    Family("GLM-4.7-Flash", "<tool_call>", "<think>{}</think>"),
    Family("MiniMax-M2", "<minimax:tool_call>", THINK),
    Family("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<｜tool▁calls▁begin｜>", THINK),
    Family("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<｜tool▁calls▁begin｜>", THINK),
    Family("deepseek-ai-DeepSeek-V3.1", "<｜tool▁calls▁begin｜>", THINK),
    Family("deepseek-ai-DeepSeek-V3.2", "<｜DSML｜function_calls>", THINK),
    Family("deepseek-ai-DeepSeek-V4", "<｜DSML｜tool_calls>", THINK),
    Family("deepseek-ai-DeepSeek-V4-Flash-0731", "<｜DSML｜tool_calls>", THINK),
    Family("moonshotai-Kimi-K2", "<|tool_calls_section_begin|>"),
    Family("Kimi-K2-Instruct", "<|tool_calls_section_begin|>"),
    Family("Kimi-K2-Thinking", "<|tool_calls_section_begin|>", "<think>{}</think>"),
    Family("mistralai-Ministral-3-14B-Reasoning-2512", "[TOOL_CALLS]", "[THINK]{}[/THINK]"),
    Family("unsloth-mistral-Devstral-Small-2507", "[TOOL_CALLS]"),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]"),
    Family("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_CALLS]"),
    Family("meta-llama-Llama-3.1-8B-Instruct", '{"name"', calls=1),
    Family("meta-llama-Llama-3.2-3B-Instruct", '{"name"', calls=1),
    Family("meta-llama-Llama-3.3-70B-Instruct", '{"name"', calls=1),
    Family("microsoft-Phi-3.5-mini-instruct", None),
]
# These templates write a call in a form that the parser reads and the grammar does not force.
OTHER_SPELLING = ("openai-gpt-oss", "mistralai-Mistral-Nemo")

PROPERTIES = {
    "city": {"type": "string", "description": 'A "name" <in> full'},
    "days": {"type": "integer"},
    "hours": {"type": "array", "items": {"type": "number"}},
    "more": {"type": "object", "properties": {"wind": {"type": "boolean"}}},
    "note": {"type": ["string", "null"]},
    "Unit": {"type": "string", "enum": ["C", "°F"], "default": "C"},
    "when": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "It's a tool.", "parameters": parameters},
    }
    for name, parameters in [
        ("get_weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
        (
            "zip",
            {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
        ),
    ]
]
CALLS: list[Json] = [
    {"name": "get_weather", "arguments": {"city": 'Zürich "1"\n<b>', "days": 2, "hours": [1.5]}},
    {"name": "zip", "arguments": {"code": "10115"}},
]
REASONING = "I should look <it> up."
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is it wet?"}
# nibmul lists the tools itself for the templates of DeepSeek that do not.
ADDED_TOOLS = re.compile(r"(\n\n)?You can call these tools:.*?<｜tool▁calls▁end｜>", re.DOTALL)
END_OF_TURN = re.compile(
    r"<\|(call|im_end|eot_id|tool_response)\|?>|<｜end▁of▁sentence｜>|\[e~\[|</s>"
)


def exchange(count: int, **more: str) -> list[Json]:
    """An assistant's calls, and their results."""
    calls = [{"id": f"call0000{n}", "type": "function", "function": CALLS[n]} for n in range(count)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": '{"é": 1}'} for call in calls
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, *results]


def conversations(family: Family) -> Iterator[Json]:
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": REASONING}
    histories: list[list[Json]] = [[USER], [SYSTEM, USER], [SYSTEM, USER, answer, USER]]
    reasoned = exchange(family.calls, reasoning_content=REASONING)
    with_calls = [
        [USER, *exchange(1)],
        [SYSTEM, USER, *reasoned],
        [USER, *reasoned, *reasoned, answer, USER],
    ]
    for switch in [{}, {"enable_thinking": True}, {"enable_thinking": False}]:
        yield from ({"messages": messages, **switch} for messages in histories)
        if family.first_tag:
            yield from (
                {"messages": messages, "tools": TOOLS, **switch}
                for messages in histories + with_calls
            )


def in_own_shape(name: str, message: Json) -> Json:
    """The message as the template's publisher asks for it, where that is not OpenAI's shape."""
    message = copy.deepcopy(message)
    if "reasoning_content" in message and "gpt-oss" in name:
        message["thinking"] = message.pop("reasoning_content")
    if "reasoning_content" in message and "Ministral" in name:
        thinking = {"type": "thinking", "thinking": message.pop("reasoning_content")}
        message["content"] = [thinking, {"type": "text", "text": message["content"]}]
    if "tool_calls" in message and "R1-Distill-Llama" in name:
        message["content"] = None
        for call in message["tool_calls"]:
            arguments = json.dumps(
                call["function"]["arguments"], ensure_ascii=False, separators=(",", ":")
            )
            call["function"]["arguments"] = arguments
    return message


def jinja(name: str, source: str, variables: Json) -> str | None:
    """Renders with transformers' settings, except that lists may change, as Kimi's templates need."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters |= {"tojson": tojson, "from_json": json.loads}
    environment.globals |= {
        "raise_exception": refuse,
        "strftime_now": datetime.now().astimezone().strftime,
    }
    defaults = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_generation_prompt": True,
        "tools": None,
    }
    messages = [in_own_shape(name, message) for message in variables["messages"]]
    try:
        return str(
            environment.from_string(source).render(defaults | variables | {"messages": messages})
        )
    except (jinja2.TemplateError, TypeError, RecursionError):
        return None


def written_answer(family: Family, source: str) -> str:
    """The calls as the template itself writes them, after reasoning."""
    assert family.first_tag
    turn = {"messages": [USER, exchange(family.calls)[0]], "add_generation_prompt": False}
    text = jinja(family.template, source, turn) or ""
    calls = END_OF_TURN.split(text[text.index(family.first_tag, text.index(USER["content"])) :])[0]
    reasoning = (family.reasoning or "").format(REASONING)
    prompt = jinja(family.template, source, {"messages": [USER], "enable_thinking": True}) or ""
    is_open = prompt.rstrip().endswith("<think>")
    return (reasoning.removeprefix("<think>") if is_open else reasoning) + calls.rstrip()


def cuts(answer: str, count: int) -> list[list[str]]:
    """First at the tags, and then at random bytes. No cut begins with a tag that a prompt may end in."""
    scripts, raw = [[piece for piece in TAG.split(answer) if piece]], answer.encode()
    for seed in range(count - 1):
        places = sorted(random.Random(seed).sample(range(2, len(raw)), min(len(raw) // 4, 40)))
        scripts.append(
            [raw[a:b].decode(errors="surrogateescape") for a, b in pairwise([0, *places, None])]
        )
    return scripts


def parts(url: str, body: Json) -> tuple[str, str, list[Json]]:
    """The reasoning, the content and the calls of an answer."""
    with OPENER.open(url, json.dumps(body).encode()) as reply:
        events = [json.loads(line.removeprefix(b"data: ")) for line in reply if b"{" in line]
    choices = [event["choices"][0] for event in events]
    messages = [choice.get("delta", choice.get("message")) for choice in choices]
    reasoning, content = (
        "".join(m.get(key) or "" for m in messages) for key in ["reasoning_content", "content"]
    )
    calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    return (
        reasoning,
        content,
        [call | {"arguments": json.loads(call["arguments"])} for call in calls],
    )


def compare_prompts(address: str, family: Family, source: str) -> list[bool]:
    results = []
    for variables in conversations(family):
        switch = {key: value for key, value in variables.items() if key == "enable_thinking"}
        try:
            prompt = post(
                f"{address}/apply-template", variables | {"chat_template_kwargs": switch}
            )["prompt"]
        except urllib.error.HTTPError as error:
            prompt, problem = None, error.read().decode()
        expected = jinja(family.template, source, variables)
        if variables["messages"][0] == SYSTEM and SYSTEM["content"] not in (expected or ""):
            # nibmul moves a system message that the template would drop or refuse.
            results.append(SYSTEM["content"] in (prompt or ""))
        else:
            results.append((prompt and ADDED_TOOLS.sub("", prompt)) == expected)
        if not results[-1] and results.count(False) == 1:
            print(f"  Jinja2: {expected!r}\n  nibmul: {prompt or problem!r}")
    return results


def compare_answers(address: str, family: Family, firsts: list[int]) -> list[bool]:
    expected = (REASONING if family.reasoning else "", "", CALLS[: family.calls])
    # A grammar forces JSON with spaces, which this template was not given.
    is_forced = (
        not family.template.startswith(OTHER_SPELLING) and "Distill-Llama" not in family.template
    )
    results = []
    for first, stream, choice in product(
        firsts, [False, True], ["auto", "required"][: 1 + is_forced]
    ):
        body = {"messages": [USER], "tools": TOOLS, "tool_choice": choice, "stream": stream}
        body |= {"temperature": 0, "max_tokens": 200, "logit_bias": [[first, 30]]}
        body["chat_template_kwargs"] = {"enable_thinking": True}
        found = parts(f"{address}/v1/chat/completions", body)
        results.append(found == expected)
        if found != expected and results.count(False) == 1:
            print(f"  with tool_choice {choice}: {found!r}")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul", help="the nibmul binary")
    parser.add_argument("templates", type=Path, help="llama.cpp's models/templates folder")
    parser.add_argument("--cuts", type=int, default=6, help="how many ways to cut each answer")
    parser.add_argument("--only", default="", help="a part of a template's name")
    args = parser.parse_args()
    prompts: list[bool] = []
    answers: list[bool] = []
    for family in (family for family in FAMILIES if args.only in family.template):
        source = (args.templates / f"{family.template}.jinja").read_text(encoding="utf-8")
        scripts = cuts(written_answer(family, source), args.cuts) if family.first_tag else []
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "reciter.gguf"
            firsts = write_reciter(model, source, scripts)
            with serving(
                args.nibmul, str(model), "--device", "cpu", "-t", "1", "-c", "16384"
            ) as address:
                same, read = (
                    compare_prompts(address, family, source),
                    compare_answers(address, family, firsts),
                )
        print(
            f"{family.template}: {sum(same)} of {len(same)} prompts, {sum(read)} of {len(read)} answers",
            flush=True,
        )
        prompts, answers = prompts + same, answers + read
    print(
        f"{sum(prompts)} of {len(prompts)} prompts match, and {sum(answers)} of {len(answers)} answers parse"
    )
    return 0 if prompts and all(prompts + answers) else 1


if __name__ == "__main__":
    sys.exit(main())
