"""What a source yields: a text, a prompt with its answer, or a chat as one such pair a turn."""

import json
from typing import Any, NamedTuple

from system.errors import UserError


class Chunk(NamedTuple):
    """A document, or a part of one that is too long to hold."""

    text: str
    more: bool = False  # the next chunk continues it
    group: str = ""  # documents of one group are all trained on, or all held out
    notes: dict[str, int] | None = None  # the counts when it was read
    prompt: str | None = None  # of a pair, whose text is then the answer


def pair(prompt: str, answer: str, group: str = "") -> Chunk:
    return Chunk(answer, group=f"prompt {group or prompt}", prompt=prompt)


def chat(messages: Any, where: object) -> list[Chunk]:
    """Each of the assistant's turns, as the answer to all that came before it."""
    history, pairs, opening = "", [], ""
    try:
        for turn in json.loads(messages) if isinstance(messages, str) else messages:
            role = turn["role"].strip().capitalize()
            history += f"{role}:\n"
            if role == "Assistant":
                pairs.append((history, turn["content"]))
            history += turn["content"] + "\n\n"
            if role == "User":
                opening = opening or history
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{where}: {messages!r:.60} is not a chat; write it as a JSON list of "
            '{"role": TEXT, "content": TEXT}'
        ) from None
    return [pair(prompt, answer, group=opening) for prompt, answer in pairs]
