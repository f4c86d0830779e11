import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import BASIC, logits_of, random_model, run, shell

from attention.facts import layer_masks
from attention.kvcache import Decoder
from config import Config
from masks import MASKS
from sample import SEPARATOR, generate, pick, sample
from system.errors import UserError

NONE = torch.tensor([], dtype=torch.long)


@pytest.mark.parametrize("prompt", [1, 9, 290])
@pytest.mark.parametrize("mask", [*BASIC, "window,prefix"])
@torch.inference_mode()
def test_cached_decoding_equals_the_full_pass(mask, prompt):
    model, size = random_model(mask=mask, window=4, n_kv_head=1), prompt + 20
    tokens = torch.randint(257, (2, size))
    expected = logits_of(model, tokens, [[(size, prompt)]] * 2)  # only the prompt is the prefix
    decoder = Decoder(model, layer_masks(model.cfg), tokens[:, :prompt], prompt, size, 1.0)
    for t in range(prompt, size):
        torch.testing.assert_close(decoder.logits, expected[:, t - 1], atol=1e-4, rtol=1e-4)
        decoder.feed(tokens[:, t : t + 1])


@torch.inference_mode()
def test_a_windowed_layers_cache_is_bounded():
    model = random_model(mask="window,sinks,causal", window=8, n_layer=3)
    decoder = Decoder(model, layer_masks(model.cfg), torch.randint(257, (1, 50)), 50, 400, 1.0)
    assert [k.shape[2] for k, _ in decoder.cache.values()] == [8, 12, 400]


@pytest.mark.parametrize(
    ("mask", "stride"), [("prefix", 1), ("every_prefix", 1), ("every_prefix", 3)]
)
@pytest.mark.parametrize("length", [5, 40])
def test_greedy_text_equals_a_loop_of_full_passes_beyond_block_size(mask, stride, length):
    model = random_model(mask=mask, stride=stride, block_size=16)
    prompt = torch.randint(257, (length,)).tolist()
    context, expected = prompt[-16:], []
    for done in range(30):
        n = len(context)
        P = max(1, n - done) if mask == "prefix" else 1 + (n - 1) // stride * stride
        expected.append(int(logits_of(model, torch.tensor([context]), [[(n, P)]])[0, -1].argmax()))
        context = (context + expected[-1:])[-8 if n == 16 else 0 :]
    cfg = replace(model.cfg, temperature=0, max_new_tokens=30)
    assert [tokens[0] for tokens in generate(model, prompt, cfg, NONE)] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 0}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-50}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(20000, 1)
    drawn = pick(
        logits, Config(**{"temperature": 1.0} | settings), torch.Generator().manual_seed(0)
    )
    assert (drawn[:, 0].bincount(minlength=4) / 20000).tolist() == pytest.approx(
        expected, abs=0.012
    )


def test_unused_ids_are_never_drawn():
    model = random_model(temperature=5.0, top_k=0, max_new_tokens=50, num_samples=8)
    drawn = torch.tensor(list(generate(model, [0], model.cfg, torch.arange(3, 257))))
    assert drawn.unique().tolist() == [0, 1, 2]


def test_a_moved_run_samples_without_its_data_and_stops_at_end_of_text(tiny, capsys):
    Path("a.txt").write_text("".join(f"{i} is né.\n" for i in range(300)), encoding="utf-8")
    run(tiny, "run", data="a.txt", document="line", max_iters=60, eval_interval=0, mask="prefix")
    shutil.move("run", "moved")
    Path("a.txt").unlink()
    Path("prompt.txt").write_text("\ufeff123 i", encoding="utf-8")
    done = shell("sample.py", init_from="moved", prompt_file="prompt.txt", temperature=0)
    assert done.stdout == "123 is né.\n" and "mask=prefix" in done.stderr

    def texts(**settings):
        sample({"init_from": "moved/best.safetensors", "num_samples": 3} | settings)
        return capsys.readouterr().out.split(SEPARATOR + "\n")

    assert texts(seed=1) == texts(seed=1) != texts(seed=2)
    assert len(set(texts())) == 3
    assert texts(temperature=0, prompt="123 i", dtype="bfloat16") == [done.stdout] * 3
    assert texts(temperature=0, prompt="123 i", mask="window", window=1) != [done.stdout] * 3


def test_a_hand_written_mask_trains_and_samples_until_its_rule_is_edited(tiny, capsys):
    run(tiny, "run", mask="sinks")
    sample({"init_from": "run", "prompt": "the", "max_new_tokens": 5})
    assert capsys.readouterr().out.startswith("the")
    MASKS["sinks"] = MASKS["causal"]
    with pytest.raises(UserError, match="not the rule that run.* was trained with"):
        sample({"init_from": "run"})
    with pytest.raises(UserError, match="other code, in masks.py"):
        run(tiny, "run", mask="sinks")
