"""Two benchmarks' calls and the official clients, against Granite.

clients.py NIBMUL GRANITE.gguf
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import anthropic
import ollama
import openai
import pydantic
from harness import get, post, prompt_of, serving, stream

LLAMA_FLAGS = (
    "-c 8192 -ngl 999 -ctk f16 -ctv f16 -b 512 -ub 512 --parallel 1 --host 127.0.0.1 "
    "--metrics --no-mmap"
)
KEY = "a key"
QUESTION: list[Any] = [
    {"role": "user", "content": "What is the capital of France? Answer in one word."}
]
WEATHER: list[Any] = [{"role": "user", "content": "What is the weather in Paris now?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get a city's weather", "parameters": CITY}
TOOLS: list[Any] = [{"type": "function", "function": FUNCTION}]
RESULT = '{"celsius": 17}'
TEXTS = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose again."]


class Capital(pydantic.BaseModel):
    city: str
    is_in_europe: bool


def assert_nearest(vectors: Sequence[Sequence[float]]) -> None:
    """The first of `TEXTS` must be nearer to the second than to the third."""
    same, near, far = (sum(a * b for a, b in zip(vectors[0], it, strict=True)) for it in vectors)
    assert abs(same - 1) < 1e-4 and near > far, (same, near, far)


def llama_benchmark(address: str) -> None:
    assert json.loads(get(f"{address}/health")) == {"status": "ok"}
    body = {
        "prompt": " benchmark" * 512,
        "n_predict": 128,
        "temperature": 0,
        "seed": 42,
        "top_k": 20,
        "cache_prompt": False,
    }
    events, _ = stream(f"{address}/completion", body)
    timings = events[-1]["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (0, 512)
    # Whether Granite ends this prompt early depends on how it was quantized.
    assert timings["predicted_n"] in {"limit": [128], "eos": range(1, 129)}[events[-1]["stop_type"]]
    assert timings["prompt_per_second"] > 0 and timings["predicted_per_second"] > 0
    whole = post(f"{address}/completion", body | {"cache_prompt": True})
    assert whole["content"] == "".join(event["content"] for event in events)
    assert whole["timings"]["cache_n"] == 511


def ollama_benchmark(address: str) -> None:
    url, options = f"{address}/api/generate", {"num_predict": 256, "num_ctx": 4096, "num_gpu": 0}
    body = {"model": "granite:1b", "prompt": prompt_of(address, 537), "think": False}
    body["options"] = options | {"seed": 1}
    post(url, {"model": "granite:1b", "keep_alive": 0})
    assert json.loads(get(f"{address}/api/ps")) == {"models": []}
    events, _ = stream(url, body)
    cold, warm = events[-1], post(url, body | {"stream": False})
    assert cold["done"] and cold["prompt_eval_count"] == 537 and cold["eval_count"] > 0
    parts = [cold[f"{part}_duration"] for part in ("load", "prompt_eval", "eval")]
    assert all(isinstance(part, int) and part > 0 for part in parts)
    assert sum(parts) <= cold["total_duration"]
    assert (cold["prompt_eval_cached_count"], warm["prompt_eval_cached_count"]) == (0, 536)
    assert warm["response"] == "".join(event["response"] for event in events)
    assert json.loads(get(f"{address}/api/ps"))["models"][0]["name"] == cold["model"]


def openai_client(address: str) -> None:
    client = openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0)
    ask: dict[str, Any] = {"model": client.models.list().data[0].id, "temperature": 0}
    ask["max_tokens"] = 60
    chat = client.chat.completions

    whole = chat.create(messages=QUESTION, logprobs=True, top_logprobs=2, **ask)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason in ("stop", "length")
    first = choice.logprobs.content[0]
    assert first.token == first.top_logprobs[0].token and first.logprob <= 0
    with chat.stream(messages=QUESTION, stream_options={"include_usage": True}, **ask) as chunks:
        streamed = chunks.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage and streamed.usage.total_tokens == whole.usage.total_tokens

    counting = {"prompt": "1, 2, 3, 4,", "stop": ", 8", **ask}
    assert client.completions.create(**counting).choices[0].text == " 5, 6, 7"
    pieces = client.completions.create(stream=True, **counting)
    assert "".join(piece.choices[0].text for piece in pieces) == " 5, 6, 7"

    parsed = chat.parse(messages=QUESTION, response_format=Capital, **ask).choices[0].message
    assert parsed.parsed and "Paris" in parsed.parsed.city

    for tool_choice in ("auto", "required"):
        calling = {"messages": WEATHER, "tools": TOOLS, "tool_choice": tool_choice, **ask}
        with chat.stream(**calling) as chunks:
            replies = [chunks.get_final_completion(), chat.create(**calling)]
        for reply in replies:
            message = reply.choices[0].message
            assert reply.choices[0].finish_reason == "tool_calls" and message.tool_calls, reply
            call = message.tool_calls[0]
            assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    history: list[Any] = [*WEATHER, message, result]
    with chat.stream(messages=history, tools=TOOLS, **ask) as chunks:
        assert "17" in (chunks.get_final_completion().choices[0].message.content or "")

    vectors = client.embeddings.create(model=ask["model"], input=TEXTS).data
    assert_nearest([vector.embedding for vector in vectors])

    for caller, prompt, expected in (
        (client, "word " * 5000, openai.BadRequestError),
        (client.with_options(api_key="wrong"), "word", openai.AuthenticationError),
    ):
        try:
            caller.completions.create(prompt=prompt, stream=True, **ask)
        except expected:
            continue
        raise AssertionError(f"no {expected.__name__}")


def responses_client(address: str) -> None:
    responses = openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0).responses
    ask: dict[str, Any] = {"model": "any", "temperature": 0, "max_output_tokens": 60}
    parsed = responses.parse(input=QUESTION, text_format=Capital, **ask).output_parsed
    assert parsed and "Paris" in parsed.city

    ask["tools"] = [{"type": "function", **FUNCTION}]
    with responses.stream(input=WEATHER, **ask) as events:
        reply = events.get_final_response()
    call = reply.output[0]
    assert call.type == "function_call" and json.loads(call.arguments) == {"city": "Paris"}, reply
    assert reply.usage
    counted = responses.input_tokens.count(input=WEATHER, tools=ask["tools"])
    assert counted.input_tokens == reply.usage.input_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    history: list[Any] = [*WEATHER, call, result]
    with responses.stream(input=history, **ask) as events:
        text = "".join(it.delta for it in events if it.type == "response.output_text.delta")
        assert "17" in text and events.get_final_response().output_text == text
    assert responses.create(input=history, **ask).output_text == text


def anthropic_client(address: str) -> None:
    client = anthropic.Anthropic(base_url=address, api_key=KEY, max_retries=0)
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}
    ask: dict[str, Any] = {"model": "any", "tools": [tool]}
    counted = client.messages.count_tokens(messages=WEATHER, **ask)
    ask |= {"max_tokens": 60, "extra_body": {"temperature": 0}}
    with client.messages.stream(messages=WEATHER, **ask) as events:
        reply = events.get_final_message()
    call, usage = reply.content[0], reply.usage
    assert reply.stop_reason == "tool_use" and call.type == "tool_use", reply
    assert call.input == {"city": "Paris"}
    assert counted.input_tokens == usage.input_tokens + (usage.cache_read_input_tokens or 0)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    history: list[Any] = [*WEATHER, *turns]
    with client.messages.stream(messages=history, **ask) as events:
        text = "".join(events.text_stream)
    assert "17" in text and client.messages.create(messages=history, **ask).content[0].text == text

    for caller, prompt, expected in (
        (client, "word " * 5000, anthropic.BadRequestError),
        (client.with_options(api_key="wrong"), "word", anthropic.AuthenticationError),
    ):
        try:
            caller.messages.create(messages=[{"role": "user", "content": prompt}], **ask)
        except expected:
            continue
        raise AssertionError(f"no {expected.__name__}")


def ollama_client(address: str) -> None:
    client = ollama.Client(address, headers={"Authorization": f"Bearer {KEY}"})
    model = client.list().models[0].model
    assert model and "tools" in (client.show(model).capabilities or [])
    ask: dict[str, Any] = {"model": model, "options": {"temperature": 0, "num_predict": 60}}

    text = client.chat(messages=QUESTION, **ask).message.content
    pieces = client.chat(messages=QUESTION, stream=True, **ask)
    assert "Paris" in text and "".join(piece.message.content or "" for piece in pieces) == text
    prompt = QUESTION[0]["content"]
    assert client.generate(prompt=prompt, **ask).response == text
    assert (
        "".join(
            piece.response or "" for piece in client.generate(prompt=prompt, stream=True, **ask)
        )
        == text
    )

    reply = client.chat(messages=QUESTION, format=Capital.model_json_schema(), **ask)
    assert "Paris" in Capital.model_validate_json(reply.message.content).city
    pieces = client.chat(messages=WEATHER, tools=TOOLS, stream=True, **ask)
    calls = [call for piece in pieces for call in piece.message.tool_calls or []]
    assert calls == client.chat(messages=WEATHER, tools=TOOLS, **ask).message.tool_calls
    assert calls[0].function.arguments == {"city": "Paris"}

    result = {"role": "tool", "tool_name": calls[0].function.name, "content": RESULT}
    history = [*WEATHER, {"role": "assistant", "tool_calls": calls}, result]
    pieces = client.chat(messages=history, tools=TOOLS, stream=True, **ask)
    assert "17" in "".join(piece.message.content or "" for piece in pieces)
    assert_nearest(client.embed(model=model, input=TEXTS).embeddings)

    assert client.ps().models[0].context_length == 4096
    try:
        client.generate(prompt="word " * 5000, **ask)
    except ollama.ResponseError as error:
        assert error.status_code == 400 and "4096" in error.error
    else:
        raise AssertionError("a long prompt was not refused")


def main(nibmul: str, model: str) -> None:
    for arguments, checks in (
        (["-m", model, *LLAMA_FLAGS.split()], [llama_benchmark]),
        ([model, "--device", "cpu"], [ollama_benchmark]),
        (
            [model, "--api-key", KEY, "--parallel", "2", "--ctx", "4096"],
            [openai_client, responses_client, anthropic_client, ollama_client],
        ),
    ):
        with serving(nibmul, *arguments) as address:
            for check in checks:
                check(address)
                print(f"  {check.__name__}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
