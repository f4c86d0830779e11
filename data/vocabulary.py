"""What defines a tokenizer, as plain data: from tiktoken, from transformers, and back to it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from data import cache, hub
from system.errors import UserError

EOT_TEXT = "<|endoftext|>"
KNOWN_EOT = {"bytes": 256, "gpt2": 50256}  # in both it is the last id
# Of the tokens and not of the files, which transformers lays out anew when it saves them.
GPT2_SHA256 = "f5f299f91c3753a53068cda7a6ab8e10244a9996c48fefd3862917ecd7e25cc7"
BYTES = [chr(byte) for byte in range(256)] + [""]
PROBE = "It's  12345 CamelCase\n\n\te\u0301 ﬁ 東京!?"
FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # a tokenizer's folder has one


@dataclass
class Vocabulary:
    name: str  # bytes or a tiktoken encoding; empty for any other
    tokens: list[str]  # each id's bytes, in Latin-1; none for an id that stands for no text
    eot: int  # ends a document
    lead: int  # comes before one
    adds_lead: bool = False  # transformers puts it before every text
    pattern: str = ""  # by which tiktoken splits words
    # The rest is for those that only the `tokenizers` library can run.
    backend: str = ""  # as in tokenizer.json
    digest: str = ""  # of what it does to a text, and not of how its files spell that
    special: list[int] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)  # where generation ends, besides at eot
    options: dict[str, Any] = field(default_factory=dict)  # the chat template, and tokens' roles


def named(name: str) -> Vocabulary:
    if name == "bytes":
        return Vocabulary(name, BYTES, 256, 256)
    import tiktoken

    if name not in (names := tiktoken.list_encoding_names()):
        known = f"use bytes, {', '.join(names)}, a hub id or a folder"
        return saved_in(hub.model_folder(name, f"tokenizer={name} is unknown ({known})"))
    if name == "gpt2":
        return saved_in(hub.model_folder(name, "tokenizer=gpt2 lacks its files (bytes needs none)"))
    try:
        encoding = tiktoken.get_encoding(name)
    except OSError as error:
        raise UserError(f"tokenizer={name} lacks its files (bytes needs none): {error}") from error
    texts = {i: text.decode("latin-1") for text, i in encoding._mergeable_ranks.items()}
    tokens = [texts.get(i, "") for i in range(encoding.n_vocab)]
    return Vocabulary(
        name, tokens, encoding.eot_token, encoding.eot_token, False, encoding._pat_str
    )


def is_in(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def saved_in(folder: Path) -> Vocabulary:
    if not is_in(folder):
        raise UserError(f"{folder} holds no tokenizer; name one with --tokenizer")
    return Vocabulary(**cache.of_model_folder(folder, from_transformers, "data/vocabulary.py"))


def from_transformers(folder: Path) -> dict[str, Any]:
    from tiktoken_ext.openai_public import r50k_pat_str
    from transformers import AutoTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    backend, ids, eot = theirs.backend_tokenizer, theirs.get_vocab(), theirs.eos_token_id
    backend.no_truncation()
    backend.no_padding()
    if eot is None:
        raise UserError(f"the tokenizer in {folder} has no eos_token to end documents with")
    added = theirs.added_tokens_decoder
    byte_of = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
    byte_level = "ByteLevel" in repr(backend.decoder)
    tokens = [""] * (max(ids.values()) + 1)
    for text, i in ids.items():
        if byte_level and i not in added:
            tokens[i] = text.translate(byte_of)
        else:  # as SentencePiece spells a blank and a byte
            text = text.replace("▁", " ").encode().decode("latin-1")
            tokens[i] = re.sub(r"^<0x(..)>$", lambda byte: chr(int(byte[1], 16)), text)
    tokens[eot] = ""

    adds_lead = theirs("a").input_ids[0] == theirs.bos_token_id
    lead = theirs.bos_token_id if adds_lead else ids.get(EOT_TEXT, eot)
    digest = hashlib.sha256(" ".join(tokens[:-1]).encode("latin-1")).hexdigest()
    if not (theirs.chat_template or tokens[-1] or theirs.add_prefix_space):  # ours are quicker
        if tokens == BYTES:
            return asdict(Vocabulary("bytes", tokens, eot, eot, adds_lead))
        if digest == GPT2_SHA256:
            return asdict(Vocabulary("gpt2", tokens, eot, eot, adds_lead, r50k_pat_str))
    found = Vocabulary("", tokens, eot, lead, adds_lead, backend=backend.to_str())
    merges = json.loads(found.backend)["model"].get("merges")
    meaning = tokens, eot, lead, merges, theirs.chat_template, theirs.tokenize(PROBE)
    found.digest = hashlib.sha256(repr(meaning).encode()).hexdigest()[:16]
    found.special = [i for i, token in added.items() if token.special]
    found.options = theirs.special_tokens_map | {"chat_template": theirs.chat_template}
    if (file := folder / "generation_config.json").exists():
        stops = json.loads(file.read_bytes()).get("eos_token_id") or []
        found.stops = stops if isinstance(stops, list) else [stops]
    return asdict(found)


def backend_of(described: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(described)


def to_transformers(vocabulary: Vocabulary, **options: Any) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if vocabulary.backend:
        backend = backend_of(vocabulary.backend)
        return PreTrainedTokenizerFast(tokenizer_object=backend, **vocabulary.options | options)
    letters = bytes_to_unicode()
    ids = {text.translate(letters): i for i, text in enumerate(vocabulary.tokens) if text}
    # tiktoken merges whichever neighbours make the lowest id, so any way to make a token counts.
    halves = ((word[:i], word[i:]) for word in ids for i in range(1, len(word)))
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    backend = Tokenizer(models.BPE(ids | {EOT_TEXT: vocabulary.eot}, merges, ignore_merges=True))
    # Oniguruma reads `$` as any line's end, and `{1,3}+` as a repeat.
    pattern = vocabulary.pattern.replace("$", r"\z").replace("{1,3}+", "{1,3}")
    words = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, spelling])
    backend.decoder = decoders.ByteLevel()
    options = dict.fromkeys(("bos_token", "eos_token", "pad_token"), EOT_TEXT) | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, split_special_tokens=True, **options)
