"""The `openai` and `langchain-openai` packages, used as their own manuals use them."""

import argparse
import json
from typing import Any, Literal

import openai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tools.server import serve

QUESTION = "What is the weather in Paris, in celsius?"
ASKING = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}


class Weather(BaseModel):
    """Looks up the weather."""

    city: Literal["Paris", "Lhasa"]
    unit: Literal["celsius", "fahrenheit"]


class Sun(BaseModel):
    kind: Literal["sun"]


class Rain(BaseModel):
    kind: Literal["rain"]
    millimetres: int = Field(ge=0, le=99)


class Forecast(BaseModel):
    """Nested models, a tagged union and an optional member."""

    place: Weather
    sky: Sun | Rain = Field(discriminator="kind")
    note: str | None = Field(max_length=12)


@tool
def weather(city: Literal["Paris", "Lhasa"]) -> str:
    """Looks up the weather."""
    return f"It is 21 degrees in {city}."


def openai_streams_a_call(url: str) -> Any:
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    tools = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}
    with chat.stream(**ASKING, **tools, parallel_tool_calls=False, max_tokens=80) as stream:
        kind = "tool_calls.function.arguments.delta"
        deltas = [event.arguments_delta for event in stream if event.type == kind]
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.id and len(deltas) > 1
    assert call.function.parsed_arguments == Weather(**json.loads("".join(deltas)))
    return call.function.parsed_arguments


def openai_parses_a_reply(url: str) -> Any:
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    parsed = (
        chat.parse(**ASKING, response_format=Forecast, max_tokens=150).choices[0].message.parsed
    )
    assert isinstance(parsed, Forecast)
    return parsed


def openai_is_told_of_a_bad_schema(url: str) -> Any:
    chat = openai.OpenAI(base_url=url, api_key="none").chat.completions
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "text"}}}
    try:
        chat.create(**ASKING, response_format=bad)
    except openai.BadRequestError as error:
        assert error.param == "response_format"
        return error.body["message"]
    raise AssertionError("it was accepted")


def langchain_runs_a_tool_loop(url: str) -> Any:
    model = ChatOpenAI(base_url=url, api_key="none", model="m", temperature=0, max_tokens=60)
    history = [HumanMessage(QUESTION)]
    first, *rest = model.bind_tools([weather], tool_choice="weather").stream(history)
    calling = sum(rest, first)
    (call,) = calling.tool_calls
    assert list(call["args"]) == ["city"]
    history += [calling, weather.invoke(call)]
    answer = model.bind_tools([weather]).invoke(history)
    assert answer.content or answer.tool_calls
    return call["args"], answer.content or answer.tool_calls


def langchain_gives_structured_output(url: str) -> Any:
    model = ChatOpenAI(base_url=url, api_key="none", model="m", temperature=0, max_tokens=80)
    methods = ["json_schema", "function_calling"]
    outputs = [model.with_structured_output(Weather, method=it).invoke(QUESTION) for it in methods]
    assert all(isinstance(output, Weather) for output in outputs)
    free = model.with_structured_output(method="json_mode").invoke('Repeat this JSON: {"a": 1}')
    assert isinstance(free, dict)
    return *outputs, free


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with serve(model, ["--served-model-name", "m", "--threads", "1"]) as server:
        for check in [
            openai_streams_a_call,
            openai_parses_a_reply,
            openai_is_told_of_a_bad_schema,
            langchain_runs_a_tool_loop,
            langchain_gives_structured_output,
        ]:
            result = check(f"http://127.0.0.1:{server.port}/v1")
            print(f"ok {check.__name__.replace('_', ' ')}: {result!r}", flush=True)


if __name__ == "__main__":
    main()
