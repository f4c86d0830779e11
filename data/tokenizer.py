"""Text to token ids and back: UTF-8 bytes, a tiktoken encoding, or an open model's tokenizer."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from data import hub
from data.vocabulary import EOT_TEXT, KNOWN_EOT, Vocabulary, backend_of, named, to_transformers
from system.errors import UserError

SURROGATE = re.compile("[\ud800-\udfff]")
# The three ways in which a tokenizer.json puts a blank before a text, and each one turned off.
NO_BLANK = {
    r'"prepend_scheme":"\w+"': '"prepend_scheme":"never"',
    '"prepend":"▁"': '"prepend":""',
    '"add_prefix_space":true': '"add_prefix_space":false',
}
Chat = Sequence[dict[str, str]]  # each turn has a role and a content


class Tokenizer:
    """`read` gives its vocabulary, on first use. By default that is found by the name."""

    def __init__(self, name: str, read: Callable[[], Vocabulary] | None = None) -> None:
        self.name, self.read, self.has_source = name, read or partial(named, name), bool(read)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.read()

    def at_hand(self) -> Vocabulary | None:
        """None if it would have to be downloaded, as when training on shards with no network."""
        if "vocabulary" in vars(self) or self.has_source or self.name == "bytes":
            return self.vocabulary
        return self.vocabulary if hub.is_fetched(self.name) else None

    @property
    def eot(self) -> int:
        return KNOWN_EOT.get(self.name) or self.vocabulary.eot

    @property
    def lead(self) -> int:
        return KNOWN_EOT.get(self.name) or self.vocabulary.lead

    @property
    def vocab_size(self) -> int:
        return self.eot + 1 if self.name in KNOWN_EOT else len(self.vocabulary.tokens)

    @property
    def separator(self) -> int:
        """Between documents in our shards: an id that no text gives, as a chat gives eot."""
        return self.vocab_size if self.vocabulary.backend else self.eot

    @cached_property
    def identity(self) -> str:
        """The same for one tokenizer, whatever it is called or wherever it lies."""
        return (
            self.name if self.name in KNOWN_EOT else self.vocabulary.name or self.vocabulary.digest
        )

    @property
    def has_template(self) -> bool:
        return bool(self.vocabulary.options.get("chat_template"))

    def encode(self, text: str, continues: bool = False) -> np.ndarray:
        """uint32 ids, with no lead or end-of-text. A text that `continues` gets no first blank."""
        text = text if text.isascii() else SURROGATE.sub("\ufffd", text)  # it has no UTF-8 form
        if self.vocabulary.backend:
            backend = self._continuing if continues else self._backend
            (encoded,) = backend.encode_batch_fast([text], add_special_tokens=False)  # no GIL
            return np.array(encoded.ids, np.uint32)
        if not self.vocabulary.pattern:
            return np.frombuffer(text.encode(), np.uint8).astype(np.uint32)
        try:
            return self._tiktoken.encode_to_numpy(text, disallowed_special=())
        except ValueError:  # tiktoken's regex runs out of stack on about a million blanks
            if not (half := len(text) // 2):
                raise
            return np.concatenate([self.encode(text[:half]), self.encode(text[half:])])

    def encode_all(self, texts: list[str], continues: Sequence[bool]) -> list[np.ndarray]:
        """`encode` for each text, in one call where possible, so threads seldom need the GIL."""
        if self.vocabulary.pattern:
            with suppress(ValueError):  # a text that only `encode` can handle
                ids = self._tiktoken.encode_to_numpy(
                    EOT_TEXT.join(texts), allowed_special={EOT_TEXT}, disallowed_special=()
                )
                joins = [-1, *np.flatnonzero(ids == self.eot).tolist(), len(ids)]
                if len(joins) == len(texts) + 1:  # else a text spells end-of-text itself
                    return [ids[before + 1 : after] for before, after in pairwise(joins)]
        return list(map(self.encode, texts, continues))

    def prompt(self, prompt: str | Chat) -> tuple[np.ndarray, bool]:
        """Its ids, and whether they do without a lead, as those that a chat template made do."""
        ids = self.encode(prompt if isinstance(prompt, str) else self.chat(prompt))
        openers = [self.lead] if self.vocabulary.adds_lead else self.vocabulary.special
        templated = self.has_template and not isinstance(prompt, str)
        return ids, len(ids) > 0 and (templated or int(ids[0]) in openers)

    def decode(self, ids: Sequence[int]) -> str:
        if self.vocabulary.backend:
            return self._backend.decode(ids, skip_special_tokens=False)
        spelled = "".join(self.vocabulary.tokens[i] for i in ids)
        return spelled.encode("latin-1").decode(errors="replace")

    def chat(self, turns: Chat, answered: bool = False) -> str:
        """The prompt for the assistant's next turn. If `answered`, the last turn is that one."""
        if not self.has_template:
            said = "".join(f"{turn['role'].capitalize()}:\n{turn['content']}\n\n" for turn in turns)
            return said.removesuffix("\n\n") if answered else said + "Assistant:\n"
        try:
            text = self._transformers.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not answered
            )
        except Exception as error:  # a template raises what it likes
            raise UserError(f"the chat template of {self.name} refuses a chat: {error}") from None
        return text.rstrip().removesuffix(self.decode([self.eot])) if answered else text

    @cached_property
    def _tiktoken(self) -> Any:
        import tiktoken

        ranks = {text.encode("latin-1"): i for i, text in enumerate(self.vocabulary.tokens) if text}
        pattern, special = self.vocabulary.pattern, {EOT_TEXT: self.eot}
        return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)

    @cached_property
    def _backend(self) -> Any:
        return backend_of(self.vocabulary.backend)

    @cached_property
    def _continuing(self) -> Any:
        described = self.vocabulary.backend
        for blank, none in NO_BLANK.items():
            described = re.sub(blank, none, described)
        return backend_of(described)

    @cached_property
    def _transformers(self) -> Any:
        return to_transformers(self.vocabulary)
