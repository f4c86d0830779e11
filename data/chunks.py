"""What a source yields: a text, a prompt with its answer, or a chat as one such pair a turn."""

import json
from typing import Any, NamedTuple

import numpy as np

from data.tokenizer import Chat
from system.errors import UserError


class Chunk(NamedTuple):
    """A document, or a part of one that is too long to hold."""

    text: str = ""
    more: bool = False  # the next chunk continues it
    group: str = ""  # documents of one group are all trained on, or all held out
    notes: dict[str, int] | None = None  # the counts when it was read
    prompt: str | Chat | None = None  # of a pair, whose text is then the answer
    continues: bool = False  # it is an answer, or a later part of its document
    ids: np.ndarray | None = None  # in place of a text


def pair(prompt: str, answer: str) -> Chunk:
    return Chunk(answer, group=f"prompt {prompt}", prompt=prompt, continues=True)


def turns_of(messages: Any, where: object) -> list[dict[str, str]]:
    try:
        return [
            turn | {"role": turn["role"].strip().lower(), "content": "" + turn["content"]}
            for turn in (json.loads(messages) if isinstance(messages, str) else messages)
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{where}: {messages!r:.60} is not a chat; write it as a JSON list of "
            '{"role": TEXT, "content": TEXT}'
        ) from None


def chat(messages: Any, where: object) -> list[Chunk]:
    """Each of the assistant's turns, as the answer to all that came before it."""
    turns = turns_of(messages, where)
    roles = [turn["role"] for turn in turns]
    opening = turns[: roles.index("user") + 1] if "user" in roles else turns[:1]
    group = f"chat {[(turn['role'], turn['content']) for turn in opening]}"
    answers = (i for i, role in enumerate(roles) if role == "assistant")
    return [Chunk(turns[i]["content"], False, group, None, turns[:i], True) for i in answers]
