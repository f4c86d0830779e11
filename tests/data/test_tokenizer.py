import json
import random
import shutil
from pathlib import Path

import pytest

from data.tokenizer import Tokenizer
from system.errors import UserError

AWKWARD = [
    "Hello, world! It's 2024.\n\n  indented\ttab  ",
    "before <|endoftext|> after",
    "日本語 עברית हिन्दी 👩‍💻",
    "\x00\x1b[0m\x7f\r\n\ufeff",
    "",
]


@pytest.fixture(scope="module")
def gpt2_folder(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("gpt2")
    try:
        for name in ("merges.txt", "vocab.json", "config.json"):
            shutil.copy(hf_hub_download("openai-community/gpt2", name), folder)
    except OSError:
        pytest.skip("GPT-2's tokenizer files are neither cached nor reachable")
    return folder


@pytest.fixture(scope="module", params=["bytes", "gpt2"])
def tokenizer(request):
    name = request.getfixturevalue("gpt2_folder") if request.param == "gpt2" else "bytes"
    return Tokenizer(str(name))


def decode(tokenizer, ids):
    return tokenizer.decode(ids.tolist())


def test_bytes_ids_are_the_utf8_bytes():
    assert Tokenizer("bytes").encode("aé").tolist() == [0x61, 0xC3, 0xA9]


def test_gpt2_ids_equal_those_of_an_independent_bpe(gpt2_folder):
    from tokenizers import ByteLevelBPETokenizer

    oracle = ByteLevelBPETokenizer(str(gpt2_folder / "vocab.json"), str(gpt2_folder / "merges.txt"))
    ours = Tokenizer("gpt2")
    for text in [*AWKWARD, Path(json.__file__).read_text(encoding="utf-8")]:
        assert ours.encode(text).tolist() == oracle.encode(text).ids


def test_any_text_decodes_back_and_holds_no_end_of_text(tokenizer):
    for text in [*AWKWARD, " " * 1_100_000 + "x", "a" * 100_000]:
        ids = tokenizer.encode(text)
        assert decode(tokenizer, ids) == text
        assert tokenizer.eot not in ids


def test_half_a_surrogate_pair_becomes_the_replacement_character(tokenizer):
    assert decode(tokenizer, tokenizer.encode_all(["a\ud800b"], [False])[0]) == "a\ufffdb"


def test_a_batch_gives_the_ids_of_each_text_alone(tokenizer):
    rng = random.Random(0)
    parts = ["a", " ", "\n", "'s", "é", "1", "<|", "endoftext", "|>", "<|endoftext|>"]
    for _ in range(300):
        texts = ["".join(rng.choices(parts, k=rng.randrange(5))) for _ in range(rng.randrange(4))]
        together = [ids.tolist() for ids in tokenizer.encode_all(texts, [False] * len(texts))]
        assert together == [tokenizer.encode(text).tolist() for text in texts]


def test_only_end_of_text_has_no_bytes(tokenizer):
    assert len(tokenizer.vocabulary.tokens) == tokenizer.vocab_size
    assert [i for i, text in enumerate(tokenizer.vocabulary.tokens) if not text] == [tokenizer.eot]


def test_a_vocabulary_saved_in_another_layout_is_still_gpt2(gpt2_folder):
    shutil.copytree(gpt2_folder, "copy")
    vocab = json.loads((gpt2_folder / "vocab.json").read_bytes())
    Path("copy/vocab.json").write_text(json.dumps(vocab, indent=2, sort_keys=True))
    assert Tokenizer("copy").identity == "gpt2"
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    Path("copy/vocab.json").write_text(json.dumps(vocab))
    assert Tokenizer("copy").identity != "gpt2" and Tokenizer("copy").encode("a") == vocab["a"]


def test_sentencepieces_first_blank_is_not_put_before_an_answer():
    from transformers import LlamaTokenizer

    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "▁a"]
    vocab = {text: i for i, text in enumerate(spellings)}
    theirs = LlamaTokenizer(vocab=vocab, merges=[("▁", "a")], add_bos_token=True)
    theirs.save_pretrained("llama")
    ours = Tokenizer("llama")
    assert [ours.lead, *ours.encode("a é")] == theirs("a é").input_ids
    answer = ours.encode("a a", continues=True).tolist()
    assert answer == [vocab["a"], vocab["▁a"]] and ours.decode([vocab["▁a"], *answer]) == "aa a"
    assert sum(len(ours.vocabulary.tokens[i]) for i in ours.encode("a é", True)) == 4


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UserError, match="tokenizer=gtp2 is unknown.*cl100k_base"):
        Tokenizer("gtp2").encode("a")
