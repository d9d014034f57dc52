"""Count the tokens that llama-server reads in each turn of some scripted conversations, beside those that are new.

The model needs Qwen3.5's chat template. Its own replies are dropped: the script supplies them.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import random
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_cpp.dflash.bench.server import Server, running

Messages = list[dict[str, Any]]
WORDS = ("self", "return", "value", "if", "for", "in", "name", "None", "def", "not", "path", "line")


@dataclass(frozen=True)
class Turn:
    kind: str
    n_new: int  # the tokens from the first that no earlier prompt had there
    n_read: int


Script = Iterator[tuple[str, Messages]]


class Writer:
    def __init__(self) -> None:
        self._rng = random.Random(0)

    def text(self, n_words: int) -> str:
        return " ".join(self._rng.choices(WORDS, k=n_words))

    def say(self, role: str, n_words: int) -> dict[str, Any]:
        thinking = {"reasoning_content": self.text(120)} if role == "assistant" else {}
        return {"role": role, "content": self.text(n_words), **thinking}

    def tool_step(self, n_words: int) -> Messages:
        call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": {"path": self.text(3)}}}
        return [{**self.say("assistant", 10), "tool_calls": [call]}, {**self.say("tool", n_words), "tool_call_id": "1"}]


def agent() -> Script:
    writer = Writer()
    text, say, tool_step = writer.text, writer.say, writer.tool_step
    system = say("system", 1500)
    chat = [system, say("user", 100)]
    yield "task", (chat := [*chat, *tool_step(200)])
    yield "tool loop", (chat := [*chat, *tool_step(300)])
    yield "side request", [system, say("user", 40)]
    yield "tool loop", (chat := [*chat, *tool_step(100)])
    yield "dropped thinking", (chat := [*chat, say("assistant", 60), say("user", 80)])
    yield "tool loop", (chat := [*chat, *tool_step(1500)])
    yield "retry", chat
    yield "tool loop", (chat := [*chat, *tool_step(100)])
    long_result = chat[-3]
    chat[-3] = {**long_result, "content": long_result["content"][:-200] + text(30)}
    yield "edit", chat
    yield "dropped thinking", [*chat, say("assistant", 60), say("user", 80)]


def questions() -> Script:
    """About one document, in one message."""
    writer = Writer()
    document = writer.text(2400)
    for _ in range(5):
        yield "question", [{"role": "user", "content": f"{document}\n\n{writer.text(140)}"}]


def folders() -> Script:
    """Runs of one agent, whose system prompt names its folder."""
    writer = Writer()
    system = writer.text(1500)
    for name in "abcd":
        yield "run", [{"role": "system", "content": f"{system} cwd /{name} {writer.text(700)}"}, writer.say("user", 40)]


SCRIPTS = (agent, questions, folders)


def shared_length(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def count(ask: Callable[[Messages], tuple[list[int], int]], script: Script) -> list[Turn]:
    """`ask` runs a chat, and gives the prompt's tokens and how many were read."""
    turns: list[Turn] = []
    earlier: list[list[int]] = [[]]
    for kind, messages in script:
        tokens, n_read = ask(messages)
        n_shared = max(shared_length(tokens, other) for other in earlier)
        turns.append(Turn(kind, len(tokens) - n_shared, n_read))
        earlier.append(tokens)
    return turns


def ask_server(server: Server, messages: Messages, **options: Any) -> tuple[list[int], int]:
    prompt = server.post("/apply-template", {"messages": messages, **options})["prompt"]
    reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "temperature": 0, **options})
    return server.post("/tokenize", {"content": prompt, **options})["tokens"], reply["timings"]["prompt_n"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flags", help='as in "-m TARGET.gguf -c 8192"')
    parser.add_argument("servers", type=Path, nargs="+", help="builds of llama-server")
    args = parser.parse_args()
    for script, program in itertools.product(SCRIPTS, args.servers):
        with running(program, shlex.split(args.flags)) as server:
            turns = count(functools.partial(ask_server, server), script())
        n_read, n_new = sum(turn.n_read for turn in turns), sum(turn.n_new for turn in turns)
        print(f"{script.__name__}, {program}: read {n_read} tokens, of which {n_new} were new")
        print("  " + ", ".join(f"{turn.kind} {turn.n_read - turn.n_new:+}" for turn in turns))


if __name__ == "__main__":
    main()
