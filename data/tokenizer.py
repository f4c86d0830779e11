"""Text to token ids: UTF-8 bytes, GPT-2, or another tiktoken encoding, loaded on first use."""

import hashlib
import re
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from system.errors import UserError

KNOWN_EOT = {"bytes": 256, "gpt2": 50256}  # in both it is the last id
EOT_TEXT = "<|endoftext|>"
GPT2_FILES = ("merges.txt", "vocab.json")
# Of the tokens and not of the files, which transformers lays out anew when it saves them.
GPT2_SHA256 = "f5f299f91c3753a53068cda7a6ab8e10244a9996c48fefd3862917ecd7e25cc7"
SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name, self.folder = name, folder

    @property
    def vocab_size(self) -> int:
        return self.eot + 1 if self.name in KNOWN_EOT else self._encoding.n_vocab

    @property
    def eot(self) -> int:
        return KNOWN_EOT.get(self.name) or self._encoding.eot_token

    @property
    def pattern(self) -> str:
        return "" if self.name == "bytes" else self._encoding._pat_str

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The text of each id; empty for special tokens and unused ids."""
        if self.name == "bytes":
            return [bytes([i]) for i in range(256)] + [b""]
        texts = {i: text for text, i in self._encoding._mergeable_ranks.items()}
        return [texts.get(i, b"") for i in range(self.vocab_size)]

    def encode(self, text: str) -> np.ndarray:
        """uint32 ids, with no end-of-text. The spelling of a special token is ordinary text."""
        try:
            if self.name == "bytes":
                return np.frombuffer(text.encode(), np.uint8).astype(np.uint32)
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:  # half of a surrogate pair has no UTF-8 form
            return self.encode(SURROGATE.sub("\ufffd", text))
        except ValueError:  # tiktoken's regex runs out of stack on about a million blanks
            if not (half := len(text) // 2):
                raise
            return np.concatenate([self.encode(text[:half]), self.encode(text[half:])])

    def encode_all(self, texts: list[str]) -> list[np.ndarray]:
        """`encode` for each text, in one call where possible, so threads seldom need the GIL."""
        if self.name != "bytes":
            with suppress(ValueError):  # a text that only `encode` can handle
                ids = self._encoding.encode_to_numpy(
                    EOT_TEXT.join(texts), allowed_special={EOT_TEXT}, disallowed_special=()
                )
                joins = [-1, *np.flatnonzero(ids == self.eot).tolist(), len(ids)]
                if len(joins) == len(texts) + 1:  # else a text spells end-of-text itself
                    return [ids[before + 1 : after] for before, after in pairwise(joins)]
        return [self.encode(text) for text in texts]

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        names = tiktoken.list_encoding_names()
        if self.name not in names:
            raise UserError(f"tokenizer={self.name} is unknown; use bytes, {', '.join(names)}")
        try:
            return gpt2(self.folder) if self.name == "gpt2" else tiktoken.get_encoding(self.name)
        except OSError as error:
            raise UserError(
                f"tokenizer={self.name} could not get its files (bytes needs none): {error}"
            ) from error


def gpt2(folder: Path | None) -> Any:
    import tiktoken
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    if folder and all((folder / name).is_file() for name in GPT2_FILES):
        merges, vocab = (str(folder / name) for name in GPT2_FILES)
    else:
        from huggingface_hub import hf_hub_download

        merges, vocab = (hf_hub_download("openai-community/gpt2", name) for name in GPT2_FILES)
    # tiktoken caches even local files by name; their hashes keep it from using a stale copy.
    hashes = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in (merges, vocab)]
    try:
        ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab, hashes[0], hashes[1])
    except (AssertionError, KeyError, ValueError):
        ranks = {}
    if hashlib.sha256(b" ".join(ranks)).hexdigest() != GPT2_SHA256:
        raise UserError(f"{merges} and {vocab} are not GPT-2's, the only tokenizer read from files")
    special = {EOT_TEXT: KNOWN_EOT["gpt2"]}
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
    )
