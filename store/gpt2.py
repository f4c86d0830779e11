"""GPT-2 as transformers stores it: its settings, and its names for our weights."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from store.checkpoint import open_tensors
from system.errors import UserError

SIZES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
SWITCHES = {
    "rope": False,
    "norm": "layer",
    "qk_norm": False,
    "activation": "gelu",
    "bias": True,
    "embedding_norm": False,
    "tie_embeddings": True,
}
NAMES = {
    "token_embedding": "wte.weight",
    "position_embedding": "wpe.weight",
    "blocks.": "h.",
    "attn_norm": "ln_1",
    "attn.qkv": "attn.c_attn",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    ".out.": ".c_proj.",
    "norm.": "ln_f.",
}
UNUSED = re.compile(r"\.attn\.(masked_)?bias$|^lm_head\.")  # stored masks, and the tied head
# What our model computes. A config.json that says otherwise describes another one.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def their_name(name: str) -> str:
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


def flip(name: str, weight: Tensor) -> Tensor:
    """Between our layout and theirs, whose blocks hold (inputs, outputs) matrices."""
    return weight.t() if name.startswith("blocks.") else weight


def download(size: str) -> Path:
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "model.safetensors"):
        path = hf_hub_download(f"openai-community/{size}", file)
    return Path(path).parent


def settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    theirs = json.loads(path.read_bytes())
    for key, value in ASSUMED.items():
        if theirs.get(key, value) != value:
            raise UserError(f"{path} has {key}={theirs[key]}, and only GPT-2's {value} can load")
    tokenizer = {50257: "gpt2", 257: "bytes"}.get(theirs["vocab_size"])
    if tokenizer is None:
        raise UserError(f"{path} has vocab_size={theirs['vocab_size']}, and GPT-2's is 50257")
    shape = {key: theirs[key] for key in ("n_layer", "n_head", "n_embd")}
    rest = {"n_kv_head": 0, "block_size": theirs["n_positions"], "tokenizer": tokenizer}
    return SWITCHES | shape | rest


def our_name(name: str) -> str:
    name = name.removeprefix("transformer.")
    for ours, theirs in NAMES.items():
        name = re.sub(rf"\b{re.escape(theirs)}", ours, name)
    return name


def weights(folder: Path) -> dict[str, Tensor]:
    file = open_tensors(folder / "model.safetensors")
    names = {our_name(name): name for name in file.keys() if not UNUSED.search(name)}  # noqa: SIM118
    return {ours: flip(ours, file.get_tensor(theirs)).float() for ours, theirs in names.items()}
