"""Prompts and answers: how they are read, packed, trained on and scored; and the tasks."""

import csv
import json
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    attention_by_formula,
    edited_copy,
    lines,
    random_model,
    run,
    shell,
    visible_by_loop,
)

from attention.plan import Attention
from config import Config
from data import prepare
from data.batches import training_steps
from data.heldout import HeldOut
from data.tokenizer import Tokenizer
from data.vocabulary import Vocabulary
from sample import sample
from system import cli
from system.errors import UserError
from system.machine import Machine
from train import open_stream
from validation import Validation

BYTES, EOT = Tokenizer("bytes"), 256
PAIRS = [
    ("2+2=", "4"),
    ("", "no prompt"),
    ("no answer", ""),
    ('a; "b",\nc ', " é"),
    ("half", "0.5"),
]
WHOLE = {"val_fraction": 1, "eval_only": True}


def write(path, records):
    records = [r if isinstance(r, dict) else {"prompt": r[0], "completion": r[1]} for r in records]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def ids(corpus):
    spans = zip(corpus.bounds, corpus.bounds[1:], corpus.pairs[:, 1] if corpus.shards else [])
    return [
        (corpus.read(a + 1, a + s).tolist(), corpus.read(a + s, b).tolist()) for a, b, s in spans
    ]


def sides(data, **settings):
    loaded = prepare.load(Config(data=str(data), **settings), BYTES)
    return [
        [(bytes(prompt).decode(), bytes(answer).decode()) for prompt, answer in ids(corpus)]
        for corpus in (loaded.train, loaded.val)
    ]


def messages(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def test_pairs_as_people_save_them_give_the_clean_files_tokens():
    numbers = [(p, json.loads(a) if a[:1].isdigit() else a) for p, a in PAIRS]
    write("clean.jsonl", PAIRS)
    Path("numbers.json").write_text(
        json.dumps([{"Completion": a, "Prompt": p} for p, a in numbers])
    )
    with open("excel.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Prompt", "Completion "), *PAIRS, ("", "")])
    pq.write_table(pa.table(list(zip(*PAIRS)), ["prompt", "completion"]), "a.parquet")
    for name in ("clean.jsonl", "numbers.json", "excel.csv", "a.parquet"):
        assert sides(name, **WHOLE)[1] == PAIRS
    pq.write_table(pa.table({"q": ["1+6", "?"], "a": [7, None], "text": ["x", "y"]}), "b.parquet")
    assert sides("b.parquet", prompt_column="q", completion_column="a", **WHOLE)[1] == [
        ("1+6", "7")
    ]


def test_a_text_column_is_read_as_before_and_that_is_said(capsys):
    data = write("a.jsonl", [{"text": "both", "prompt": "bo", "completion": "th"}])
    assert prepare.load(Config(data=data, **WHOLE), BYTES).val.pairs is None
    assert "not their prompt and completion" in capsys.readouterr().err
    assert sides(data, prompt_column="prompt", **WHOLE)[1] == [("bo", "th")]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"question": "a", "answer": "b"}], "--prompt_column and --completion_column"),
        ([("a", ["b"])], "line 1.*--completion_column"),
        ([{"messages": [{"from": "human"}]}], "line 1.*is not a chat"),
        ([messages(("assistant", None))], "line 1.*is not a chat"),
        ([("same", "a"), ("same", "b")], "too short to split"),
    ],
)
def test_bad_pairs_are_refused_with_the_way_out(records, message):
    with pytest.raises(UserError, match=message):
        sides(write("a.jsonl", records))


def test_pairs_are_not_pooled_with_plain_text():
    Path("in").mkdir()
    write("in/a.jsonl", PAIRS)
    Path("in/notes.md").write_text("About")
    with pytest.raises(UserError, match="mixes pairs with plain text"):
        sides("in")


def test_every_turn_of_the_assistant_is_an_answer_and_no_other_turn():
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V"), ("assistant", "B")]
    records = [messages(*turns, ("user", "W")), messages(("user", "unanswered"))]
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(r["messages"])] for r in records)])
    first = "System:\nS\n\nUser:\nU\n\nAssistant:\n"
    expected = [(first, "A"), (first + "A\n\nUser:\nV\n\nAssistant:\n", "B")]
    assert sides(write("a.jsonl", records), **WHOLE)[1] == sides("a.csv", **WHOLE)[1] == expected


def test_a_boundary_inside_a_token_leaves_the_prompt_as_sampling_encodes_it():
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = {bytes([i]): i for i in range(256)} | {b"he": 256, b"ll": 257, b"hell": 258}
    tokens = [text.decode("latin-1") for text in ranks]
    made_up = Tokenizer("t", lambda: Vocabulary("t", [*tokens, ""], 259, 259, False, r50k_pat_str))
    data = prepare.load(Config(data=write("a.jsonl", [("hel", "l")]), **WHOLE), made_up)
    assert made_up.encode("hell") == [258] and ids(data.val) == [([256, ord("l")], [ord("l")])]


@pytest.mark.parametrize("prompts", [2, 7, 100])
def test_pairs_stay_whole_and_equal_prompts_go_to_one_side(prompts):
    pairs = [(f"prompt {i % prompts}", f"answer {i}") for i in range(300)]
    train, val = sides(write("a.jsonl", pairs))
    assert val and sorted(train + val) == sorted(pairs) and not dict(train).keys() & dict(val)
    assert sides("a.jsonl", max_tokens=20, **WHOLE)[1] == pairs[:2]


def test_a_trained_prompt_is_left_out_of_val_data_but_a_shared_passage_is_not():
    passage = "".join(random.Random(0).choices("abcdefgh", k=400))
    data = write("a.jsonl", [("1+1", "2"), (passage + "who", "me")])
    cfg = Config(data=data, val_data=write("b.jsonl", [("1+1", "two"), (passage + "why", "so")]))
    held_out = HeldOut(prepare.load(cfg, BYTES), cfg)
    assert [piece.split for row in held_out.rows for piece in row] == [404]


def test_a_few_long_pairs_are_counted_and_more_are_refused_with_the_size_that_fits(tiny, capsys):
    short, val_data = [(f"{i}=", "x") for i in range(100)], write("val.jsonl", PAIRS)
    long = [(f"{i}" + "." * 50, "answer") for i in range(10)]
    settings = tiny | {"val_data": val_data, "max_iters": 1}
    run(settings, "few", data=write("a.jsonl", short + long[:2]))
    assert "2 of 102 training pairs are longer than block_size=48" in capsys.readouterr().err
    with pytest.raises(UserError, match="10 of 110 training.*--block_size=58 fits all"):
        run(settings, "many", data=write("a.jsonl", short + long))
    refused = shell("compare.py", ok=False, **settings | {"data": "a.jsonl", "block_size": 2})
    assert "--block_size=58 fits all" in refused.stderr


def test_prepared_pairs_move_and_only_they_have_a_new_format(monkeypatch):
    Path("a.txt").write_text("0123456789")
    for source, version in ((write("a.jsonl", PAIRS), 2), ("a.txt", 1), ("a.jsonl", 2)):
        monkeypatch.setattr(sys, "argv", ["prepare", source, "--out_dir=shards"])
        prepare.main()
        assert json.loads(Path("shards/nanomask.json").read_text())["format"] == version
        assert len(list(Path("shards").glob("*pairs*"))) == 2 * (version - 1)
    assert sides(Path("shards").rename("moved")) == sides("a.jsonl")
    Path("moved/train_pairs.int32").write_bytes(bytes(4))
    with pytest.raises(UserError, match="train_pairs.int32 is damaged"):
        sides("moved")


def losses_alone(model, prompt, answer, rule):
    tokens, P = (
        torch.tensor([EOT, *prompt.encode(), *answer.encode(), EOT]),
        1 + len(prompt.encode()),
    )
    n = len(tokens) - 1
    visible = visible_by_loop(rule, [[(n, P)]], 3, True)
    attends = [lambda q, k, v: attention_by_formula(q, k, v, visible)] * 2
    states = model.states(tokens[None, :-1], torch.arange(n)[None], attends)
    each = F.cross_entropy(model.logits(states[0]), tokens[1:], reduction="none")
    return each, each[P - 1 :]


@pytest.mark.parametrize(
    ("mask", "suffix_loss"),
    [("prefix", False), ("causal", True), ("causal", False), ("window", True)],
)
def test_the_loss_on_packed_pairs_equals_a_loop_over_single_pairs(mask, suffix_loss):
    data = write("a.jsonl", PAIRS)
    settings = {"mask": mask, "suffix_loss": suffix_loss, "window": 3, "block_size": 24}
    model = random_model(data=data, global_batch_size=1, val_data=data, **settings)
    cfg, data = model.cfg, prepare.load(model.cfg, BYTES)
    machine = Machine(cfg)
    attention, stream = Attention(cfg, machine), open_stream(data.train, cfg)
    steps, total, count = training_steps(data.train, stream, cfg, machine), 0, 0
    assert len(stream.rows) < len(PAIRS)
    for _ in range(len(stream.rows)):
        batches, _ = next(steps)
        count += batches.targets
        for b in batches:
            total += model(b.inputs, b.positions, attention.plan(b.layout), b.targets)[0]
    every, answers = map(torch.cat, zip(*(losses_alone(model, *pair, mask) for pair in PAIRS)))
    trained = answers if mask == "prefix" or suffix_loss else every
    assert count == len(trained) and total.item() == pytest.approx(trained.sum().item(), rel=1e-5)
    validation = Validation(data, attention, replace(cfg, eval_only=True), machine)
    val_loss = validation.evaluate(model, 1.0)["val_loss"]
    assert val_loss == pytest.approx(answers.mean().item(), rel=1e-5)


def test_the_prompt_is_read_both_ways_and_no_answer_token_reaches_its_states():
    model = random_model(mask="prefix", block_size=8, global_batch_size=1)

    def states(prompt, answer):
        data = write("a.jsonl", [(prompt, answer)])
        corpus, cfg = prepare.load(Config(data=data, val_data=data), BYTES).train, model.cfg
        machine = Machine(cfg)
        (b,), _ = next(training_steps(corpus, open_stream(corpus, cfg), cfg, machine))
        return model.states(b.inputs, b.positions, Attention(cfg, machine).plan(b.layout))[0, :5]

    assert torch.equal(states("abcd", "efg"), states("abcd", "xyz"))
    assert not torch.allclose(states("abcd", "efg")[1], states("abcx", "efg")[1])


@pytest.fixture(scope="module")
def half_trained(tmp_path_factory):
    """A run that gets some answers right, and the held-out pairs."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("pairs")
    words = sorted({"".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(500)})
    rng.shuffle(words)
    pairs = [(word + "=", word[-2:] if word[0] != "a" else word[0]) for word in words]
    # Answers that stop early or go on, which a right model must get wrong.
    val = [*pairs[:20], (pairs[20][0], pairs[20][1][:-1]), (pairs[21][0], pairs[21][1] + "a")]
    data = {
        "data": write(folder / "a.jsonl", pairs[22:]),
        "val_data": write(folder / "b.jsonl", val),
    }
    model = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 20, "mask": "prefix"}
    return run(data | model | {"max_iters": 40, "device": "cpu"}, folder / "run"), val


@pytest.mark.parametrize(
    "settings",
    [
        {"mask": "prefix"},
        {"mask": "causal", "document_mask": False},
        {"mask": "window", "window": 4},
        {"mask": "separators", "window": 3, "separator": ord("a")},
        {"mask": "every_prefix", "stride": 1},
        {"mask": "every_prefix", "stride": 3},
    ],
    ids=str,
)
def test_exact_match_is_what_greedy_sampling_gives(half_trained, capsys, monkeypatch, settings):
    monkeypatch.setattr("system.ops.CHUNK", 3)
    folder, pairs = half_trained
    settings, right = settings | {"init_from": str(folder), "device": "cpu"}, 0
    for prompt, answer in pairs:
        sample(settings | {"prompt": prompt, "temperature": 0, "max_new_tokens": 5})
        right += capsys.readouterr().out == prompt + answer + "\n"
    (line,) = lines(run(settings, "scored", eval_only=True, micro_batch_size=2))
    assert 0 < right < len(pairs) and line["val_exact_match"] == pytest.approx(right / len(pairs))
    assert "exact match" in capsys.readouterr().err


def test_exact_match_is_the_same_on_two_ranks(half_trained):
    folder, _ = half_trained
    shell("train.py", ranks=2, init_from=folder, eval_only=True, device="cpu", out_dir="two")
    assert lines("two")[0]["val_exact_match"] == lines(folder)[-1]["val_exact_match"]


def test_exact_match_is_the_same_when_compiled(half_trained, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    folder, _ = half_trained
    settings = {"init_from": str(folder), "eval_only": True, "device": "cpu", "compile": True}
    (line,) = lines(run(settings, "compiled"))
    assert line["val_exact_match"] == lines(folder)[-1]["val_exact_match"]


def solve(name, prompt):
    if name == "recall":
        return re.search(f"{prompt[-1]}([A-Z])", prompt)[1]
    if name == "odd_one_out":
        (odd,) = (letter for letter, count in Counter(prompt[:-1]).items() if count == 1)
        return odd
    return str(sum(map(int, prompt[:-1].split("+"))))[::-1]


@pytest.mark.parametrize("name", ["recall", "odd_one_out", "addition"])
def test_a_task_has_right_answers_that_fit_its_rows_and_no_prompt_twice(name):
    settings = cli.Parser(None, cli.TRAIN_KEYS).settings([str(ROOT / f"configs/tasks/{name}.yaml")])
    train, val = sides(**settings | {"task_examples": 1250, "task_val_examples": 300})
    assert (len(train), len(val), len(dict(train + val))) == (1250, 300, 1550)
    assert all(answer == solve(name, prompt) for prompt, answer in train + val)
    assert max(1 + len(prompt + answer) for prompt, answer in train + val) == settings["block_size"]


def test_addition_is_sampled_as_published_and_holds_out_the_same_sums_at_every_size():
    train, val = sides("task:addition", task_examples=5000)
    assert val == sides("task:addition", task_examples=1250)[1]
    digits = [Counter(max(map(len, p[:-1].split("+"))) for p, _ in side) for side in (train, val)]
    assert digits[0][1] == 100 and digits[1][1] == 0
    assert digits[0][2] / 4900 == pytest.approx(9900 / (9900 + 99000), abs=0.015)


@pytest.mark.parametrize(
    ("data", "size", "message"),
    [
        ("task:typo", 0, "use recall, odd_one_out, addition"),
        ("task:recall", 1, "distinct prompts; raise task_size"),
        ("task:recall", 99, "task_size=99"),
    ],
)
def test_an_impossible_task_is_refused(data, size, message):
    with pytest.raises(UserError, match=message):
        sides(data, task_size=size)


def test_an_edit_to_a_task_renews_its_data_and_no_other(tiny):
    script = (
        "import sys; from data.prepare import *\n"
        "for name in sys.argv[1:]:\n"
        "    val = load(Config(data=name, task_examples=9), Tokenizer('bytes')).val\n"
        "    print(val.shards[0].path, ':' in name and chr(val.read(0, val.pairs[0, 1])[-1]))"
    )
    line = [sys.executable, "-c", script, tiny["data"], "task:odd_one_out"]
    before, after = (
        subprocess.check_output(line, cwd=edited_copy(*edits), text=True).splitlines()
        for edits in ([], [("data/tasks.py", 'letters) + "="', 'letters) + ">"')])
    )
    assert before[0] == after[0] and (before[1][-1], after[1][-1]) == ("=", ">")
