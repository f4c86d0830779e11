import json
import random
import shutil
from pathlib import Path

import pytest

from data.tokenizer import GPT2_FILES, Tokenizer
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
        for name in GPT2_FILES:
            shutil.copy(hf_hub_download("openai-community/gpt2", name), folder)
    except OSError:
        pytest.skip("GPT-2's tokenizer files are neither cached nor reachable")
    return folder


@pytest.fixture(scope="module", params=["bytes", "gpt2"])
def tokenizer(request):
    folder = request.getfixturevalue("gpt2_folder") if request.param == "gpt2" else None
    return Tokenizer(request.param, folder)


def decode(tokenizer, ids):
    return b"".join(tokenizer.token_bytes[i] for i in ids.tolist()).decode()


def test_bytes_ids_are_the_utf8_bytes():
    assert Tokenizer("bytes").encode("aé").tolist() == [0x61, 0xC3, 0xA9]


def test_gpt2_ids_equal_those_of_an_independent_bpe(gpt2_folder):
    from tokenizers import ByteLevelBPETokenizer

    oracle = ByteLevelBPETokenizer(str(gpt2_folder / "vocab.json"), str(gpt2_folder / "merges.txt"))
    ours = Tokenizer("gpt2", gpt2_folder)
    for text in [*AWKWARD, Path(json.__file__).read_text(encoding="utf-8")]:
        assert ours.encode(text).tolist() == oracle.encode(text).ids


def test_any_text_decodes_back_and_holds_no_end_of_text(tokenizer):
    for text in [*AWKWARD, " " * 1_100_000 + "x", "a" * 100_000]:
        ids = tokenizer.encode(text)
        assert decode(tokenizer, ids) == text
        assert tokenizer.eot not in ids


def test_half_a_surrogate_pair_becomes_the_replacement_character(tokenizer):
    assert decode(tokenizer, tokenizer.encode_all(["a\ud800b"])[0]) == "a\ufffdb"


def test_a_batch_gives_the_ids_of_each_text_alone(tokenizer):
    rng = random.Random(0)
    parts = ["a", " ", "\n", "'s", "é", "1", "<|", "endoftext", "|>", "<|endoftext|>"]
    for _ in range(300):
        texts = ["".join(rng.choices(parts, k=rng.randrange(5))) for _ in range(rng.randrange(4))]
        together = [ids.tolist() for ids in tokenizer.encode_all(texts)]
        assert together == [tokenizer.encode(text).tolist() for text in texts]


def test_only_end_of_text_has_no_bytes(tokenizer):
    assert len(tokenizer.token_bytes) == tokenizer.vocab_size
    assert [i for i, text in enumerate(tokenizer.token_bytes) if not text] == [tokenizer.eot]


def test_a_vocabulary_saved_in_another_layout_is_still_gpt2(gpt2_folder, tmp_path):
    shutil.copy(gpt2_folder / "merges.txt", tmp_path)
    vocab = json.loads((gpt2_folder / "vocab.json").read_bytes())
    (tmp_path / "vocab.json").write_text(json.dumps(vocab, indent=2, sort_keys=True))
    assert Tokenizer("gpt2", tmp_path).encode("Hello world").tolist() == [15496, 995]


def test_another_models_files_are_refused_on_first_use(tmp_path):
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    tokenizer = Tokenizer("gpt2", tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eot) == (50257, 50256)
    with pytest.raises(UserError, match="not GPT-2's"):
        tokenizer.encode("ab")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UserError, match="tokenizer=gtp2 is unknown.*cl100k_base"):
        Tokenizer("gtp2").encode("a")
