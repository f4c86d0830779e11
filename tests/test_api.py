"""nanomask.load, and the commands that are built on it."""

import json
from pathlib import Path

import pytest
import torch
from helpers import run, visible_by_loop
from transformers import AutoModelForCausalLM

import nanomask
from export import export
from system.errors import UserError
from tools.draw import draw

PAIRS = [("the cat", " sat"), ("", "a dog"), ("né", ""), ("on a mat and " * 5, "the dog ran")]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return run(tiny, tmp_path_factory.mktemp("api") / "run", max_iters=30, eval_interval=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mask": "prefix"},
        {"mask": "window", "window": (2, 7), "document_mask": False},
        {"mask": "every_prefix", "stride": 3},
    ],
)
def test_packed_scores_equal_one_pass_for_each_token(trained, settings):
    model = nanomask.load(trained, device="cpu", **settings)
    for (prompt, completion), (score, greedy) in zip(PAIRS, model.score_all(PAIRS), strict=True):
        answer = list(completion.encode())
        context = [256, *prompt.encode()][len(answer) - 49 :]
        rows = [model.logits(context, answer[:i])[-1].log_softmax(-1) for i in range(len(answer))]
        assert score == pytest.approx(sum(row[y].item() for row, y in zip(rows, answer)), abs=1e-4)
        assert greedy == all(row.argmax() == y for row, y in zip(rows, answer))
    text = model.generate("the c", temperature=0, max_new_tokens=6)
    assert text and model.score_all([("the c", text)])[0][1]


def test_attention_weights_equal_transformers_and_follow_any_mask(trained):
    export(str(trained), Path("hf"))
    theirs = AutoModelForCausalLM.from_pretrained("hf", attn_implementation="eager")
    expected = theirs(torch.tensor([[256, *b"the cat"]]), output_attentions=True).attentions
    ours = nanomask.load(trained, device="cpu").attention("the ", "cat")
    torch.testing.assert_close(ours, torch.cat(expected), atol=1e-5, rtol=0)
    for name in ("prefix", "half_heads"):
        weights = nanomask.load(trained, mask=name, window=2).attention("the ", "cat")
        assert ((weights > 0) == visible_by_loop(name, [[(8, 5)]], 2, True)).all()


def test_a_rule_from_python_runs_with_its_setting(trained):
    @nanomask.mask
    def near(q, k, reach=1):
        return (k <= q) & (q - k <= reach)

    ours = nanomask.load(trained, mask="near", reach=2).logits("the cat")
    torch.testing.assert_close(
        ours, nanomask.load(trained, mask="window", window=3).logits("the cat")
    )


def test_mistakes_are_named(trained):
    model = nanomask.load(trained)
    for call, reason in [
        (lambda: nanomask.load(trained, n_layer=1), "n_layer is not a setting here"),
        (lambda: nanomask.load("no_such_run"), "no such folder"),
        (lambda: model.generate("a", mask="window"), "mask is not a setting here"),
        (lambda: model.generate("a", top_p=2), "top_p=2.0 is impossible"),
        (lambda: model.logits("a" * 48), "49 tokens exceeds block_size=48"),
        (lambda: model.score("", "a" * 49), "49 tokens exceeds block_size=48"),
        (lambda: model.score("a", ["12", "34"]), "is not one text"),
        (lambda: model.generate([{"role": "user"}]), "is not a chat"),
        (lambda: model.logits([300]), "from 0 to 256"),
    ]:
        with pytest.raises(UserError, match=reason):
            call()


def test_the_weights_are_drawn_and_the_prompt_stays_text(trained):
    draw("a.svg", layers="1", init_from=str(trained), prompt="$\\x$ 東")
    picture = Path("a.svg").read_text()
    assert "layer 1" in picture and "layer 0" not in picture and "<!-- $ -->" in picture


def test_lm_eval_scores_alike_through_the_adapter_and_the_export(trained):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from tools.harness import Harness

    words = ["cat", "dog", "mat", "sat"]
    records = [
        {"q": f"the {a} ran on a", "a": i, "long": f"{a} and " * 9} for i, a in enumerate(words)
    ]
    Path("t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": "t.jsonl", "cache_dir": "c"}}
    shared |= {"test_split": "train", "doc_to_text": "q", "doc_to_target": "a"}
    kinds = {
        "multiple_choice": {"doc_to_choice": words},
        "loglikelihood_rolling": {"doc_to_target": "long"},
        "generate_until": {"generation_kwargs": {"until": ["d"], "max_gen_toks": 9}},
    }
    tasks = [shared | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()]

    def responses(model):
        manager = TaskManager(include_defaults=False)
        done = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
        return [[row["filtered_resps"] for row in done["samples"][kind]] for kind in kinds]

    export(str(trained), Path("hf"))
    *ours, texts = responses(Harness(str(trained), device="cpu"))
    *theirs, their_texts = responses(HFLM("hf", device="cpu"))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert texts == their_texts and any(text for (text,) in texts)
    assert responses(Harness(str(trained), add_bos_token=False))[1][0][0] == pytest.approx(
        nanomask.load(trained).score("", records[0]["long"][:48])
        + nanomask.load(trained).score(
            list(records[0]["long"].encode())[23:48], records[0]["long"][48:]
        ),
        abs=1e-3,
    )
    (score, _), *_ = responses(Harness(str(trained), mask="prefix", device="cpu"))[0][0]
    expected = nanomask.load(trained, mask="prefix", device="cpu").score(records[0]["q"], " cat")
    assert score == pytest.approx(expected, abs=1e-4) and abs(score - ours[0][0][0][0]) > 1e-3
