"""Every setting, with its default and its meaning. A line here makes a flag and a YAML key."""

import math
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import partial
from typing import Any, Literal, NamedTuple, get_type_hints

from system import values
from system.errors import UserError


def setting(group: str, default: Any, help: str, **more: Any) -> Any:
    """`more` may hold `least`, `most`, and `before`: what runs had before the setting existed."""
    most = 10**18 if type(default) is int else math.inf
    return field(default=default, metadata=dict(group=group, help=help, least=0, most=most) | more)


DATA, MASK, MODEL, TRAIN, RUN, SAMPLE = (
    partial(setting, group) for group in ("data", "mask", "model", "train", "run", "sample")
)
EXPERIMENT = ("mask", "model", "train", "yours")  # a plain `cap: float = 0.0` is one of "yours"


@dataclass(frozen=True)
class Config:
    data: str = DATA("stdlib", "a file, folder, pattern or hub id; stdlib, package:NAME, task:NAME")
    val_data: str = DATA("", "a separate source for validation")
    val_fraction: float = DATA(0.1, "the share of data held out when there is no val_data", most=1)
    tokenizer: str = DATA("bytes", "bytes, gpt2, another tiktoken encoding, a hub id or a folder")
    document: Literal["file", "paragraph", "line"] = DATA("file", "one document of a text file")
    text_column: str = DATA("text", "the column or field that holds the text")
    prompt_column: str = DATA("", "the column of prompts, if it is not named prompt")
    completion_column: str = DATA("", "the column of answers, if it is not named completion")
    messages_column: str = DATA("", "the column that holds a chat, if not `messages`")
    encoding: str = DATA("utf-8", "the character encoding of text, CSV and JSON files")
    delimiter: str = DATA("", "the CSV separator; by default it is read from the header")
    quotes: bool | None = DATA(None, "whether a CSV's quotes enclose cells; by default, if clear")
    skip_rows: int = DATA(0, "lines above a CSV file's header")
    subset: str = DATA("", "the configuration of a hub data set")
    split: str = DATA("train", "the split of a hub data set")
    val_split: str = DATA("", "the split of a hub data set to validate on")
    max_tokens: int = DATA(0, "read or download at most this many tokens; 0: all")
    task_size: int = DATA(0, "a task's keys, letters or digits; 0 takes its default", most=1000)
    task_examples: int = DATA(50_000, "a task's training prompts", least=1, most=10**7)
    task_val_examples: int = DATA(1000, "a task's held-out prompts", least=1, most=10**7)

    mask: str = MASK("causal", "a mask in masks.py, or one per layer, repeated: window,causal")
    window: int | tuple[int, ...] = MASK(32, "keys seen; by layer: 8,64", least=1, most=2**31 - 1)
    stride: int = MASK(16, "every_prefix: targets per copy; 1 is exact", least=1, most=2**31 - 1)
    document_mask: bool = MASK(True, "keep attention inside each document")

    n_layer: int = MODEL(3, "transformer blocks", least=1, most=1000)
    n_head: int = MODEL(3, "attention heads", least=1, most=1000)
    n_kv_head: int = MODEL(0, "key and value heads; 0 means n_head")
    n_embd: int = MODEL(96, "the width of the residual stream", least=1)
    head_size: int = MODEL(0, "a head's width; 0 means n_embd / n_head")
    mlp_width: int = MODEL(0, "the MLP's inner width; 0 means 4 x n_embd")
    rope: bool = MODEL(True, "rotary positions; false learns a table of them")
    rope_base: float = MODEL(10_000.0, "RoPE's slowest pair turns by about its inverse", least=1)
    rope_scaling: tuple[float, ...] = MODEL((), "Llama 3's factor, low, high and first context")
    norm: Literal["rms", "layer"] = MODEL("rms", "RMSNorm or LayerNorm")
    norm_eps: float = MODEL(0.0, "the norms' epsilon; 0 means 1e-6, or 1e-5 for LayerNorm")
    qk_norm: bool = MODEL(True, "normalise each head's queries and keys")
    activation: Literal["relu2", "gelu", "silu", "relu"] = MODEL("relu2", "in the MLP")
    gated: bool = MODEL(False, "multiply the activation by a second projection, as SwiGLU does")
    bias: bool = MODEL(False, "biases in the blocks and in LayerNorm")
    embedding_norm: bool = MODEL(False, "normalise the embeddings, which a high rate makes grow")
    tie_embeddings: bool = MODEL(False, "share one matrix between the embedding and the head")

    init_from: str = TRAIN("", "weights: a run, a checkpoint, a hub id or a model's folder")
    init: Literal["induction", "textbook"] = TRAIN("induction", "new weights", before="textbook")
    block_size: int = TRAIN(512, "tokens in a row: the longest context", least=1, most=2**20)
    global_batch_size: int = TRAIN(8, "rows in a step, over all ranks", least=1)
    max_iters: int = TRAIN(300, "optimiser steps; raise it to train a finished run further")
    suffix_loss: bool = TRAIN(False, "train on a prefix-LM's targets, whatever the mask")
    dropout: float = TRAIN(0.0, "on the embeddings and on each residual branch", most=0.99)
    optimizer: Literal["muon", "adamw"] = TRAIN("muon", "for the blocks' matrices")
    muon_lr: float = TRAIN(0.03, "Muon's rate")
    muon_momentum: float = TRAIN(0.9, "Muon's momentum", most=0.999)
    embedding_lr: float = TRAIN(0.1, "AdamW's rate for untied embeddings, beside Muon")
    learning_rate: float = TRAIN(0.01, "AdamW's rate for all else")
    beta1: float = TRAIN(0.8, "AdamW's first moment", most=0.9999)
    beta2: float = TRAIN(0.95, "AdamW's second moment", most=0.9999)
    weight_decay: float = TRAIN(0.0, "on the blocks' matrices")
    grad_clip: float = TRAIN(1.0, "the largest gradient norm; 0 does not clip")
    warmup_iters: int = TRAIN(0, "steps over which the rate rises from zero")
    decay_fraction: float = TRAIN(0.7, "the last share of steps, where the rate falls", most=1)
    eval_tokens: int = TRAIN(65536, "score a fixed sample of so many tokens; 0: all")
    lookahead_scoring: bool = TRAIN(False, "the biased val_loss of version 0.1", before=True)
    eval_only: bool = TRAIN(False, "evaluate and exit")
    seed: int = TRAIN(1337, "for weights, data order, dropout and sampling", most=2**32 - 1)

    # These change how a run is carried out, not what it computes, so they may differ on resuming.
    out_dir: str = RUN("", "the run's folder; by default one under out/, named by the settings")
    allow_edits: bool = RUN(False, "go on with a run or checkpoint that other code made")
    micro_batch_size: int = RUN(8, "rows in a forward pass; lower it to save memory", least=1)
    eval_interval: int = RUN(50, "steps between evaluations; 0 evaluates only the last step")
    log_interval: int = RUN(10, "steps between training lines", least=1)
    checkpoint_interval: int = RUN(1000, "steps between checkpoints; 0 goes by time alone")
    checkpoint_minutes: float = RUN(10.0, "minutes between checkpoints; 0 goes by steps alone")
    device: str = RUN("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = RUN("auto", "for matrix products")
    compile: bool | None = RUN(None, "use torch.compile; by default on CUDA only")
    attention: Literal["auto", "sdpa", "varlen", "flex", "tiled", "dense"] = RUN("auto", "kernel")
    wandb_log: bool = RUN(False, "log to Weights & Biases")
    wandb_project: str = RUN("nanomask", "the wandb project")
    wandb_group: str = RUN("", "the wandb group; compare.py gives its arms one")

    prompt: str = SAMPLE("", "the text to continue")
    prompt_file: str = SAMPLE("", "a UTF-8 file that holds the prompt")
    chat: bool = SAMPLE(False, "make the prompt a user's turn, in the chat template")
    max_new_tokens: int = SAMPLE(500, "the most tokens to generate")
    num_samples: int = SAMPLE(1, "samples, generated as one batch", least=1, most=10**5)
    temperature: float = SAMPLE(0.8, "0 is greedy")
    top_k: int = SAMPLE(200, "draw from the k likeliest tokens; 0 keeps all")
    top_p: float = SAMPLE(1.0, "draw from the fewest tokens whose probability reaches p", most=1)

    of_rules: dict[str, Any] = field(default_factory=dict)  # the settings that masks.py declares

    def __post_init__(self) -> None:
        for s in SETTINGS.values():
            value = getattr(self, s.name)
            for number in value if isinstance(value, tuple | list) else [value]:
                if isinstance(number, int | float) and not s.allows(number):
                    limit = f"from {s.least} to {s.most}".replace("to inf", "up")
                    raise UserError(f"{s.name}={number} is impossible: it must be {limit}")
        if self.n_embd % self.n_head and not self.head_size:
            raise UserError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.n_head % self.kv_heads:
            raise UserError(f"n_head={self.n_head} must be a multiple of n_kv_head={self.kv_heads}")
        if self.rope and self.head_dim % 2:
            raise UserError(f"a head's size is {self.head_dim}, but rope needs an even number")
        if len(self.rope_scaling) not in (0, 4):
            raise UserError("rope_scaling takes four numbers, such as 32,1,4,8192")
        for key, layers in (("mask", self.pattern), ("window", self.windows)):
            if not 1 <= len(layers) <= self.n_layer:
                raise UserError(f"{key} names {len(layers)} layers, but n_layer={self.n_layer}")

    @property
    def head_dim(self) -> int:
        return self.head_size or self.n_embd // self.n_head

    @property
    def mlp_dim(self) -> int:
        return self.mlp_width or 4 * self.n_embd

    @property
    def eps(self) -> float:
        return self.norm_eps or (1e-5 if self.norm == "layer" else 1e-6)

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def pattern(self) -> list[str]:
        return [name.strip() for name in self.mask.split(",")]

    @property
    def windows(self) -> tuple[int, ...]:
        return (self.window,) if isinstance(self.window, int) else self.window

    @property
    def can_start_with_induction(self) -> bool:
        """That takes two layers, and RoPE with both fast and slow pairs."""
        return self.rope and self.n_layer >= 2 and self.head_dim >= 8

    def progress_at(self, step: int) -> float:
        return step / self.max_iters if self.max_iters else 1.0

    def group(self, *groups: str) -> dict[str, Any]:
        of_rules = self.of_rules if "mask" in groups or not groups else {}
        return {key: getattr(self, key) for key in keys(*groups)} | of_rules

    def stored(self, *groups: str) -> dict[str, Any]:
        return {key: values.stored(value) for key, value in self.group(*groups).items()}

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        """A key that is not above is a rule's, or has been removed since it was stored."""
        own = {key: value for key, value in settings.items() if key in SETTINGS}
        return cls(**own, of_rules={key: settings[key] for key in settings if key not in own})

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Config":
        """A setting that came later gets the value that reproduces what was stored."""
        known = {k: s.restored(stored[k]) if k in stored else s.before for k, s in SETTINGS.items()}
        return cls.of(stored | known)


class Setting(NamedTuple):
    name: str
    type: Any
    default: Any
    before: Any
    group: str = "yours"
    help: str = ""
    least: float = -math.inf
    most: float = math.inf

    @classmethod
    def of(cls, f: Field, kind: Any) -> "Setting":
        default = f.default if f.default_factory is MISSING else f.default_factory()
        details: dict[str, Any] = {"before": default}
        details |= {key: value for key, value in f.metadata.items() if key in cls._fields}
        return cls(f.name, kind, default, **details)

    def allows(self, number: float) -> bool:
        return self.least <= number <= self.most and (number < math.inf or self.group == "yours")

    def restored(self, stored: Any) -> Any:
        return None if stored is None else self.read(values.written(stored))

    def read(self, text: str) -> Any:
        try:
            return values.read(self.type, text)
        except ValueError as error:
            raise UserError(f"{self.name}={text} is impossible: it must be {error}") from None


TYPES = get_type_hints(Config)
SETTINGS = {f.name: Setting.of(f, TYPES[f.name]) for f in fields(Config) if f.name != "of_rules"}


def keys(*groups: str) -> list[str]:
    """The settings in these groups, or all."""
    return [s.name for s in SETTINGS.values() if s.group in groups or not groups]
