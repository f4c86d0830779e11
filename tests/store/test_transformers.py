"""Weights that come from transformers and go to it, with transformers as the oracle."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import lines, logits_of, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from data.tokenizer import Tokenizer
from export import export
from sample import sample
from store import gpt2
from store.settings import resolve
from system.errors import UserError

TEXTS = [
    "The miller had three sons, and to the youngest he left only a cat.",
    "naïve 東京 🙂\t tabs,  spaces \n\nand 1234567 isn't <|endoftext|> here  \n",
    "def f(x):\n    return x + 1\n",
]


@pytest.fixture(scope="module")
def folder():
    try:
        Tokenizer("gpt2").encode("")
        return gpt2.download("gpt2")
    except (OSError, UserError):
        pytest.skip("GPT-2 is neither cached nor reachable")


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def our_logits(source, tokens, **settings):
    cfg, start = resolve({"init_from": str(source), "device": "cpu"} | settings)
    model = start.model(cfg).eval()
    return logits_of(model, tokens, [[(tokens.shape[1], 1)]])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mask": "window", "n_kv_head": 1},
        {"mask": "window,causal", "tie_embeddings": True},
        {"embedding_norm": True, "tie_embeddings": True},
        gpt2.SWITCHES,
    ],
)
def test_an_exported_model_gives_our_logits_and_our_text(tiny, settings, capsys):
    run(tiny | settings, "run", max_iters=15)
    export("run", Path("hf"))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("hf"),
        AutoTokenizer.from_pretrained("hf"),
    )
    tokens = torch.randint(257, (1, 48))
    torch.testing.assert_close(
        model(tokens).logits, our_logits("run", tokens), atol=1e-4, rtol=1e-4
    )
    assert tokenizer(TEXTS[1]).input_ids == [256, *TEXTS[1].encode()]

    capsys.readouterr()
    sample(
        {
            "init_from": "run",
            "prompt": "the c",
            "temperature": 0,
            "max_new_tokens": 20,
            "device": "cpu",
        }
    )
    ids = model.generate(**tokenizer("the c", return_tensors="pt"), max_new_tokens=20)
    assert capsys.readouterr().out == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"
    with pytest.raises(UserError, match="already holds a model"):
        export("run", Path("hf"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mask": "prefix"}, "mask=prefix is neither"),
        ({"mask": "causal,sinks"}, "mask=sinks is neither"),
        ({"qk_norm": False}, "mixture"),
        (gpt2.SWITCHES | {"mask": "window"}, "no sliding window"),
    ],
)
def test_a_model_that_transformers_would_run_wrongly_is_refused(tiny, settings, reason):
    run(tiny | settings, "run", max_iters=1)
    with pytest.raises(UserError, match=reason):
        export("run", Path("hf"))
    assert not Path("hf").exists()


def test_a_local_gpt2_folder_loads_at_a_smaller_block_size_and_not_a_larger():
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 32, "vocab_size": 257}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, initializer_range=0.5))
    model.eval().save_pretrained("local")
    tokens = torch.randint(257, (1, 20))
    ours = our_logits("local", tokens, block_size=20)
    torch.testing.assert_close(ours, model(tokens).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="only 32 positions"):
        our_logits("local", tokens, block_size=33)


@torch.no_grad()
def test_gpt2s_logits_and_greedy_text_equal_transformers(theirs, capsys):
    tokens = torch.tensor([Tokenizer("gpt2").encode(TEXTS[0]).tolist()])
    torch.testing.assert_close(our_logits("gpt2", tokens), theirs(tokens).logits, atol=1e-3, rtol=0)
    sample(
        {
            "init_from": "gpt2",
            "prompt": TEXTS[0],
            "temperature": 0,
            "max_new_tokens": 24,
            "device": "cpu",
        }
    )
    ids = theirs.generate(tokens, max_new_tokens=24, do_sample=False)[0]
    spelling = Tokenizer("gpt2").token_bytes
    assert capsys.readouterr().out == b"".join(spelling[i] for i in ids).decode() + "\n"


def test_gpt2s_loss_on_packed_documents_equals_transformers_on_each_alone(theirs):
    Path("val.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    settings = {"init_from": "gpt2", "eval_only": True, "data": "val.jsonl", "val_fraction": 1.0}
    (line,) = lines(run(settings, "run", block_size=128, device="cpu"))
    losses = []
    for text in TEXTS:
        tokens = torch.tensor([50256, *Tokenizer("gpt2").encode(text).tolist(), 50256])
        losses += F.cross_entropy(theirs(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")
    assert line["val_loss_all"] == pytest.approx(sum(losses).item() / len(losses), abs=1e-4)


def test_the_exported_gpt2_tokenizer_equals_tiktoken(tiny, folder):
    export(str(run(tiny, "run", tokenizer="gpt2", max_iters=1)), Path("hf"))
    tokenizer = AutoTokenizer.from_pretrained("hf")
    for text in [*TEXTS, Path(__file__).read_text("utf-8")]:
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert ids == Tokenizer("gpt2").encode(text).tolist() and tokenizer.decode(ids) == text
