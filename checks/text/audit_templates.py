"""Holds `nibmul serve` to one rule on every chat template in a folder: it works, or it refuses.

Each part of an agent's conversation must be in the prompt, unless the request gets a 400. A model
then recites the reasoning and the calls that the template itself writes, and the server must take
them apart. Templates whose calls cannot be read must refuse tools.

Needs `pip install gguf jinja2 numpy`. Exits with 1 on any silent loss.
"""

import argparse
import os
import re
import sys
import tempfile
import urllib.error
from collections import Counter
from pathlib import Path

from compare_templates import CALLS, USER, exchange, jinja, parts
from harness import Json, post, serving
from reciter import write_reciter

KEY = {"type": "string", "description": "A ZIP code."}
PARAMETERS = {"type": "object", "properties": {"code": KEY}, "required": ["code"]}
TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {"name": name, "description": "It looks.", "parameters": PARAMETERS},
    }
    for name in ["get_weather", "zip"]
]
THINKING = {
    "enable_thinking": True,
    "thinking": True,
    "thinking_mode": "enabled",
    "reasoning_effort": "high",
}
THOUGHT, ANSWER = "A thought.", "An answer."
# These templates never write reasoning back, so their publishers' formats are spelled out here.
THOUGHTS = {
    "Apertus": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "Apriel-1.5": "Here are my reasoning steps:\n{}\n[BEGIN FINAL RESPONSE]\n{}\n[END FINAL RESPONSE]",
    "granite-3.3": "<think>{}</think><response>{}</response>",
    "r7b": "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
}
# Jinja2 gives no call for Granite 3's template, nor for llama.cpp's own one for R1.
DEEPSEEK_CALL = (
    "</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>zip\n"
    '```json\n{"code": "10115"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
)
GRANITE_CALL = '<|tool_call|>[{"name": "zip", "arguments": {"code": "10115"}}]'
END_OF_TURN = re.compile(
    r"<\|(call|im_end|eot_id|tool_response|role_end|end_of_text)\|?>|<｜end▁of▁sentence｜>|\[e~\[|</s>"
    r"|</assistant>|<sep>"
)


def say(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def own_turn(name: str, source: str, turn: Json, tools: list[Json] | None) -> str | None:
    """What the template writes for `turn`, beyond the prompt that asks for it."""
    variables: Json = {"tools": tools, **THINKING}
    prompt = jinja(name, source, variables | {"messages": [USER]})
    whole = jinja(
        name, source, variables | {"messages": [USER, turn], "add_generation_prompt": False}
    )
    if not prompt or not whole:
        return None
    common = len(os.path.commonprefix([prompt, whole]))
    # The two may differ in the middle of a tag.
    if whole.rfind("<", 0, common) > whole.rfind(">", 0, common):
        common = whole.rfind("<", 0, common)
    return whole[common:]


def thought_script(name: str, source: str) -> str | None:
    if format := next((text for key, text in THOUGHTS.items() if key in name), None):
        return format.format(THOUGHT, ANSWER)
    turn = say("assistant", ANSWER) | {"reasoning_content": THOUGHT}
    # Harmony's template refuses reasoning under two names.
    if "reasoning_content" not in source and "gpt-oss" not in name and "Ministral" not in name:
        turn |= {"thinking": THOUGHT, "reasoning": THOUGHT}
    text = own_turn(name, source, turn, None) or ""
    if THOUGHT in text and ANSWER in text and "ASR" not in name:
        opening = jinja(name, source, {"messages": [USER], **THINKING}) or ""
        start = text.index(THOUGHT) if re.search(r"think>\s*$|steps:\n$", opening) else 0
        return text[start : text.index(ANSWER) + len(ANSWER)]
    if "<think>" in source or "</think>" in source:
        opening = jinja(name, source, {"messages": [USER], **THINKING}) or ""
        return "<think>" * (not opening.rstrip().endswith("<think>")) + f"{THOUGHT}</think>{ANSWER}"
    return None


def call_script(name: str, source: str) -> str:
    turn = exchange(2)[0]
    turn["tool_calls"] = turn["tool_calls"][1:]
    text = own_turn(name, source, turn, TOOLS) or ""
    if "10115" not in text:
        return DEEPSEEK_CALL if "deepseek" in name else GRANITE_CALL
    end = END_OF_TURN.search(text, text.index("10115"))
    return text[: end.start() if end else None].rstrip()


def lost_parts(
    address: str, messages: list[Json], tools: list[Json], words: str
) -> list[str] | None:
    """The words that are not in the prompt, or None if the request is refused."""
    try:
        prompt = post(f"{address}/apply-template", {"messages": messages, "tools": tools})["prompt"]
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        return None
    return [word for word in words.split() if word not in prompt]


def audit(nibmul: str, path: Path) -> Counter[str]:
    name, source = path.stem, path.read_text(encoding="utf-8")
    # Jinja2 does not know this tag of transformers.
    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)
    thought, faults, found = thought_script(name, plain), [], Counter[str]()
    scripts = [call_script(name, plain), thought or "Nothing."]
    opening = [
        say("system", "RULE1"),
        say("developer", "RULE2"),
        say("user", "ASK1"),
        say("user", "ASK2"),
    ]
    said = say("assistant", "SAID") | {"reasoning_content": THOUGHT}
    chat = [*opening, said, say("system", "RULE3"), say("user", "ASK3")]
    call, *results = exchange(2)
    results = [result | {"content": f"RESULT{n}"} for n, result in enumerate(results)]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "reciter.gguf"
        firsts = write_reciter(model, source, [[script] for script in scripts])
        with serving(nibmul, str(model), "--device", "cpu", "-t", "1") as address:
            ask = {
                "messages": [USER],
                "temperature": 0,
                "max_tokens": 2,
                "reasoning_effort": "high",
            }
            url = f"{address}/v1/chat/completions"
            lost = lost_parts(address, chat, [], "RULE1 RULE2 RULE3 ASK1 ASK2 ASK3 SAID")
            found["refuses chat" if lost is None else "chats"] += 1
            faults += lost or []
            has_tools = lost_parts(address, [USER], TOOLS, "") is not None
            for tools in [[], TOOLS][: 1 + has_tools]:
                for content in ["", "Wait."]:
                    history = [*opening, call | {"content": content}, *results]
                    lost = lost_parts(address, history, tools, "rich 10115 RESULT0 RESULT1 RULE2")
                    faults += ["a tool loop"] if lost is None and tools else lost or []
            found["calls" if has_tools else "refuses tools"] += 1
            if has_tools:
                faults += lost_parts(address, [USER], TOOLS, "get_weather ZIP") or []
                _, content, calls = parts(
                    url, ask | {"tools": TOOLS, "logit_bias": [[firsts[0], 30]]}
                )
                if (content, calls) != ("", CALLS[1:]):
                    faults.append(f"the call {scripts[0]!r} gave {content!r}, {calls}")
            if thought and found["chats"]:
                found["reasons"] += 1
                read = parts(url, ask | {"logit_bias": [[firsts[1], 30]]})[:2]
                if read != (THOUGHT, ANSWER):
                    faults.append(f"the thought {thought!r} gave {read}")
    print(f"{name}: {', '.join(+found)}" + "".join(f"\n  LOST {it}" for it in faults), flush=True)
    return found + Counter({"with losses": int(bool(faults))})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul", help="the nibmul binary")
    parser.add_argument("templates", type=Path, help="llama.cpp's models/templates folder")
    parser.add_argument("--only", default="", help="a part of a template's name")
    args = parser.parse_args()
    paths = sorted(args.templates.glob(f"*{args.only}*.jinja" if args.only else "*.jinja"))
    total = sum((audit(args.nibmul, path) for path in paths), Counter[str]())
    print(f"{len(paths)} templates: {dict(total)}")
    return 1 if total["with losses"] or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
