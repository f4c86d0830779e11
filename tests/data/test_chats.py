"""Chats and pairs in the shapes that published sets have."""

import json
from pathlib import Path

import pytest
from helpers import run

from config import Config
from data.prepare import load
from data.tokenizer import Tokenizer
from system.errors import UserError


def turns(i):
    said = ("assistant", "Hello!"), ("user", f"Is {i} even?"), ("assistant", str(i % 2 == 0))
    return [{"role": role, "content": content} for role, content in said]


def saved(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_chats_with_one_greeting_give_the_same_tokens_in_every_layout():
    def fingerprints(record, **settings):
        name = saved("chats.jsonl", (record(turns(i)) for i in range(100)))
        data = load(Config(data=name, **settings), Tokenizer("bytes"))
        assert 10 <= len(data.val.pairs) <= 30
        return data.train.fingerprint, data.val.fingerprint

    expected = fingerprints(lambda chat: {"messages": chat})
    assert fingerprints(lambda chat: {"talk": chat}, messages_column="talk") == expected
    assert fingerprints(lambda chat: {"prompt": chat[:2], "completion": chat[2:]}) == expected


def test_trained_prompts_are_not_held_out_however_many_answers_they_have(tiny):
    for name, answers in (("a.jsonl", "abcde"), ("b.jsonl", "vwxyz")):
        saved(name, ({"prompt": f"{i}?", "completion": x} for i in range(60) for x in answers))
    with pytest.raises(UserError, match="100% of the validation text"):
        run(tiny, "run", data="a.jsonl", val_data="b.jsonl")
