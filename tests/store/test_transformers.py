"""Weights that come from transformers and go to it, with transformers as the oracle."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import GPT2, lines, run
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from data import hub
from data.tokenizer import Tokenizer
from export import export
from nanomask import load
from sample import sample
from system.errors import UserError

SMOL = "HuggingFaceTB/SmolLM2-135M"
LLAMA3 = dict(rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0)
LLAMA3 |= dict(high_freq_factor=4.0, original_max_position_embeddings=32)
TEXTS = [
    "The miller had three sons, and to the youngest he left only a cat.",
    "naïve 東京 🙂\t tabs,  spaces \n\nand 1234567 isn't <|endoftext|> here  \n",
    "def f(x):\n    return x + 1\n",
]


def fetched(name, weights=True):
    try:
        return hub.model_folder(name, "", weights)
    except UserError:
        pytest.skip(f"{name} is neither cached nor reachable")


def our_logits(source, tokens, **settings):
    return load(source, device="cpu", **settings).logits(tokens[0].tolist())[None]


def random_folder(kind, folder="local", shard_size="1GB", **settings):
    shape = dict(vocab_size=300, hidden_size=24, intermediate_size=40, num_hidden_layers=2)
    shape |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, rms_norm_eps=1e-3)
    config = transformers.AutoConfig.for_model(
        kind, max_position_embeddings=64, bos_token_id=None, eos_token_id=256, **shape | settings
    )
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(mean=float(weight.ndim == 1), std=0.3)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def mean_loss(model, documents):
    each = [
        F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for ids in map(torch.tensor, documents)
    ]
    return torch.cat(each).mean().item()


def scored(source, records, **settings):
    Path("val.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings |= {"init_from": source, "eval_only": True, "data": "val.jsonl", "val_fraction": 1.0}
    return lines(run(settings, "scored", device="cpu"))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mask": "window", "n_kv_head": 1},
        {"mask": "window,causal", "tie_embeddings": True},
        {"embedding_norm": True, "tie_embeddings": True},
        {"qk_norm": False, "gated": True, "activation": "silu", "head_size": 8, "mlp_width": 20},
        GPT2,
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
    ours, again = load("run", device="cpu"), load("hf", device="cpu")
    torch.testing.assert_close(again.logits(TEXTS[2]), ours.logits(TEXTS[2]), atol=1e-4, rtol=1e-4)
    assert again.cfg.tokenizer == "bytes"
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
        ({"bias": True}, "mixture"),
        ({"qk_norm": False, "mask": "window"}, "llama has no sliding window"),
        (GPT2 | {"mask": "window"}, "no sliding window"),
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


@pytest.mark.parametrize("name", ["distilgpt2", SMOL])
def test_a_real_models_logits_text_and_packed_loss_equal_transformers(name):
    folder = fetched(name)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs.requires_grad_(False)
    tokenizer, ours = AutoTokenizer.from_pretrained(folder), load(name, device="cpu")
    given = tokenizer(TEXTS[0], return_tensors="pt")
    torch.testing.assert_close(ours.logits(TEXTS[0]), theirs(**given).logits[0], atol=1e-3, rtol=0)
    ids = theirs.generate(**given, max_new_tokens=12, do_sample=False)[0]
    assert TEXTS[0] + ours.generate(TEXTS[0], temperature=0, max_new_tokens=12) == tokenizer.decode(
        ids
    )

    # To gpt2, end-of-text that a document spells is ordinary text.
    eot, plain = tokenizer.eos_token_id, name != SMOL
    documents = [[eot, *tokenizer.encode(x, split_special_tokens=plain), eot] for x in TEXTS]
    line = scored(name, [{"text": text} for text in TEXTS], block_size=96, micro_batch_size=1)
    assert line["val_loss_all"] == pytest.approx(mean_loss(theirs, documents), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    ],
)
def test_a_random_sharded_model_comes_in_and_goes_out_unchanged(kind, settings):
    theirs = random_folder(kind, shard_size="20KB", **settings)
    assert len(list(Path("local").glob("*.safetensors"))) > 2
    tokens = torch.randint(256, (1, 50))
    torch.testing.assert_close(
        our_logits("local", tokens), theirs(tokens).logits, atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match="holds no tokenizer; name one with --tokenizer"):
        load("local").generate("a")
    texts = [text[:20] for text in TEXTS]
    line = scored("local", [{"text": text} for text in texts], tokenizer="bytes")
    documents = [[256, *text.encode(), 256] for text in texts]
    assert line["val_loss_all"] == pytest.approx(mean_loss(theirs, documents), abs=1e-4)

    bytes_tokenizer().save_pretrained("local")
    ids = theirs.generate(tokens, max_new_tokens=9, suppress_tokens=list(range(257, 300)))[0, 50:]
    text = load("local", device="cpu").generate(tokens[0].tolist(), temperature=0, max_new_tokens=9)
    assert text == bytes(ids[ids < 256].tolist()).decode(errors="replace")
    export("local", Path("out"))
    again = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def bytes_tokenizer():
    from data.vocabulary import named, to_transformers

    return to_transformers(named("bytes"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma3_text"}, "model_type=gemma3_text"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type=linear"),
        ({"rope_parameters": None, "rope_scaling": {"type": "yarn", "factor": 2.0}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"num_hidden_layers": 1}, "such as model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks layer 2"),
        ({"tie_word_embeddings": True}, "such as lm_head"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(change, named):
    random_folder("llama")
    path = Path("local/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=named):
        load("local")


def test_a_gpt2_folder_with_added_tokens_keeps_them_and_one_without_is_gpt2(tiny):
    tokenizer = AutoTokenizer.from_pretrained(fetched("gpt2", weights=False))
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, n_positions=48)
    model = transformers.GPT2LMHeadModel(config).eval()
    for folder in ("plain", "added"):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        tokenizer.add_tokens(["<lamp>"])
        model.resize_token_embeddings(50258)
    assert load("plain").cfg.tokenizer == "gpt2"
    given = tokenizer("a <lamp> b", return_tensors="pt")
    assert 50257 in given.input_ids
    torch.testing.assert_close(
        load("added", device="cpu").logits("a <lamp> b"), model(**given).logits[0]
    )
    tokenizer.save_pretrained("plain")
    with pytest.raises(UserError, match="has 50258 ids, and plain only 50257"):
        load("plain")
    weights = load_file("added/model.safetensors")
    save_file(weights | {"score.weight": torch.ones(2, 16)}, "added/model.safetensors")
    with pytest.raises(UserError, match="score.weight"):
        load("added")


def test_chats_take_the_models_template_and_the_run_keeps_its_tokenizer(monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(fetched(f"{SMOL}-Instruct", weights=False))
    theirs = random_folder("qwen3", vocab_size=49200, tie_word_embeddings=True)
    tokenizer.save_pretrained("local")
    said = ("system", "Hi"), ("user", "{} + 1?"), ("assistant", "{}"), ("user", "Sure?")
    said += (("assistant", "Yes"),)
    chats = [[{"role": r, "content": text.format(i)} for r, text in said] for i in range(12)]
    losses = []
    for chat in chats:
        for turns in (chat[:3], chat):
            prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True).input_ids
            ids = torch.tensor(tokenizer.apply_chat_template(turns).input_ids[:-1])  # to eos
            each = F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            losses += each[len(prompt) - 1 :].tolist()
    line = scored("local", [{"messages": chat} for chat in chats])
    assert line["val_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)

    settings = {"init_from": "local", "data": "val.jsonl", "mask": "prefix", "device": "cpu"}
    run(settings, "run", max_iters=1, global_batch_size=2)
    shutil.rmtree("local")
    monkeypatch.setenv("NANOMASK_CACHE", "elsewhere")
    model = load(shutil.copy("run/checkpoint.safetensors", "alone.safetensors"))
    assert model.encode(chats[-1][:-1]) == prompt
    assert model.generate(chats[0][:2], max_new_tokens=3)
    export(
        str(run(settings | {"init_from": "run", "mask": "causal"}, "b", max_iters=0)), Path("hf")
    )
    exported = AutoTokenizer.from_pretrained("hf")
    text = exported.apply_chat_template(chats[-1][:-1], add_generation_prompt=True, tokenize=False)
    assert exported(text).input_ids == prompt
    assert load("run", chat=True).encode("a") == model.encode([{"role": "user", "content": "a"}])
    assert lines(run(settings, "run", max_iters=2, global_batch_size=2))[-1]["step"] == 2


def test_documents_begin_with_the_models_bos_where_it_has_one():
    theirs, tokenizer = random_folder("llama"), bytes_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained("local")
    documents = [[257, *text.encode(), 256] for text in ("one", "and two")]
    line = scored("local", [{"text": "one"}, {"text": "and two"}])
    assert line["val_loss_all"] == pytest.approx(mean_loss(theirs, documents), abs=1e-4)
    assert load("local").encode("one") == documents[0][:-1]
    tokenizer.chat_template = "{{ messages[0].content }}:"
    tokenizer.save_pretrained("local")
    assert load("local", chat=True).encode("one") == list(b"one:")


def test_the_exported_gpt2_tokenizer_equals_tiktoken(tiny):
    fetched("gpt2", weights=False)
    export(str(run(tiny, "run", tokenizer="gpt2", max_iters=1)), Path("hf"))
    tokenizer = AutoTokenizer.from_pretrained("hf")
    for text in [*TEXTS, Path(__file__).read_text("utf-8")]:
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert ids == Tokenizer("gpt2").encode(text).tolist() and tokenizer.decode(ids) == text
