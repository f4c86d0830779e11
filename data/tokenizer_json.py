"""A tokenizer in the files that transformers reads."""

from typing import Any

from data.tokenizer import Tokenizer

EOT = "<|endoftext|>"
# Byte-level BPE files spell each byte as one printable character: its own, if it has one.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
LETTER = {byte: chr(byte) for byte in PRINTABLE}
LETTER |= {byte: chr(256 + i) for i, byte in enumerate(b for b in range(256) if b not in PRINTABLE)}


def tokenizer_files(tokenizer: Tokenizer, block_size: int) -> dict[str, Any]:
    spellings = (chars.decode("latin-1").translate(LETTER) for chars in tokenizer.token_bytes)
    vocab = {spelling: token for token, spelling in enumerate(spellings) if spelling}
    # tiktoken merges whichever neighbours make the lowest id, so any way to make a token counts.
    halves = ([word[:i], word[i:]] for word in vocab for i in range(1, len(word)))
    merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [byte_level | {"use_regex": False}]
    if tokenizer.pattern:
        # Oniguruma reads `$` as any line's end, and `{1,3}+` as a repeat.
        regex = {"Regex": tokenizer.pattern.replace("$", r"\z").replace("{1,3}+", "{1,3}")}
        steps.insert(
            0, {"type": "Split", "pattern": regex, "behavior": "Isolated", "invert": False}
        )
    # As in training, end-of-text leads each text.
    lead = {"SpecialToken": {"id": EOT, "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab[EOT] = tokenizer.eot
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": tokenizer.eot, "content": EOT, "special": True} | plain],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [lead, a],
                "pair": [lead, a, lead, b],
                "special_tokens": {EOT: {"id": EOT, "ids": [tokenizer.eot], "tokens": [EOT]}},
            },
            "decoder": byte_level,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": EOT,
            "eos_token": EOT,
            "pad_token": EOT,
            "split_special_tokens": True,
            "model_max_length": block_size,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }
