"""GPT-2, Llama and Qwen3 as transformers stores them. The same tables serve import and export."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from config import Config
from data import cache
from store.checkpoint import open_tensors
from system.errors import UserError


class Family(NamedTuple):
    architecture: str
    switches: dict[str, Any]  # our settings, the same in all of its models
    assumed: dict[str, Any]  # their config.json, where another value means another formula
    keys: dict[str, str]  # our settings, and their keys in config.json
    names: dict[str, str]  # our weights, and theirs, which are stacked if there are several


GPT2 = Family(
    "GPT2LMHeadModel",
    dict(rope=False, norm="layer", qk_norm=False, bias=True, gated=False, n_kv_head=0, head_size=0),
    dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False),
    {
        "n_layer": "n_layer",
        "n_head": "n_head",
        "n_embd": "n_embd",
        "mlp_width": "n_inner",
        "activation": "activation_function",
        "norm_eps": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
        "block_size": "n_positions",
    },
    {
        "token_embedding": "transformer.wte.weight",
        "position_embedding": "transformer.wpe.weight",
        "blocks.#.attn_norm": "transformer.h.#.ln_1",
        "blocks.#.attn.qkv": "transformer.h.#.attn.c_attn",
        "blocks.#.attn.out": "transformer.h.#.attn.c_proj",
        "blocks.#.mlp_norm": "transformer.h.#.ln_2",
        "blocks.#.mlp.up": "transformer.h.#.mlp.c_fc",
        "blocks.#.mlp.out": "transformer.h.#.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head.weight",
    },
)
LLAMA = Family(
    "LlamaForCausalLM",
    dict(rope=True, norm="rms", qk_norm=False, bias=False, gated=True),
    dict(attention_bias=False, mlp_bias=False),
    {
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_kv_head": "num_key_value_heads",
        "n_embd": "hidden_size",
        "head_size": "head_dim",
        "mlp_width": "intermediate_size",
        "activation": "hidden_act",
        "norm_eps": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
        "block_size": "max_position_embeddings",
    },
    {
        "token_embedding": "model.embed_tokens.weight",
        "blocks.#.attn_norm": "model.layers.#.input_layernorm",
        "blocks.#.attn.qkv": " ".join(f"model.layers.#.self_attn.{x}_proj" for x in "qkv"),
        "blocks.#.attn.q_norm": "model.layers.#.self_attn.q_norm",
        "blocks.#.attn.k_norm": "model.layers.#.self_attn.k_norm",
        "blocks.#.attn.out": "model.layers.#.self_attn.o_proj",
        "blocks.#.mlp_norm": "model.layers.#.post_attention_layernorm",
        "blocks.#.mlp.up": "model.layers.#.mlp.gate_proj model.layers.#.mlp.up_proj",
        "blocks.#.mlp.out": "model.layers.#.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head.weight",
    },
)
QWEN3 = LLAMA._replace(architecture="Qwen3ForCausalLM", switches=LLAMA.switches | {"qk_norm": True})
FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "qwen3": QWEN3}  # by model_type
ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu", "relu2": "relu2", "silu": "silu"}
LLAMA3 = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
UNUSED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")  # stored masks and rates


def their_names(family: Family, name: str) -> list[str]:
    """blocks.3.attn.out.weight is blocks.#.attn.out in the table."""
    layer = "".join(re.findall(r"\d+", name))
    stem = re.sub(r"\.(weight|bias)$", "", name)
    theirs = family.names[re.sub(r"\d+", "#", stem)].replace("#", layer)
    return [part + name.removeprefix(stem) for part in theirs.split()]


def our_names(family: Family, cfg: Config) -> list[str]:
    """Every weight that a model of this family may have."""
    stems = {stem.replace("#", str(i)) for stem in family.names for i in range(cfg.n_layer)}
    stems -= {"head"} if cfg.tie_embeddings else set()
    return [stem + kind for stem in stems for kind in ("", ".weight", ".bias")]


def flip(family: Family, name: str, weight: Tensor) -> Tensor:
    """Between our layout and theirs: GPT-2's blocks hold (inputs, outputs) matrices."""
    return weight.t() if family is GPT2 and name.startswith("blocks.") else weight


def spelled_out(folder: Path) -> dict[str, Any]:
    """config.json with every default filled in, and older keys under today's names."""
    from transformers import AutoConfig

    if (
        kind := json.loads((folder / "config.json").read_bytes()).get("model_type")
    ) not in FAMILIES:
        raise UserError(f"{folder} has model_type={kind}; only {', '.join(FAMILIES)} can load")
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()


class Pretrained:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = cache.of_model_folder(folder, spelled_out, "store/pretrained.py")
        self.family = FAMILIES[self.config["model_type"]]

    def settings(self) -> dict[str, Any]:
        rope = self.config.get("rope_parameters") or {}
        theirs = self.config | rope
        allowed = {key: [value] for key, value in self.family.assumed.items()}
        allowed |= dict(rope_type=["default", "llama3"], partial_rotary_factor=[1])
        allowed |= dict(quantization_config=[None], auto_map=[None], rope_interleaved=[False])
        activations = {b: a for a, b in ACTIVATIONS.items()} | {"gelu_pytorch_tanh": "gelu"}
        allowed[self.family.keys["activation"]] = list(activations)
        for key, values in allowed.items():
            if theirs.get(key, values[0]) not in values:
                raise UserError(
                    f"{self.folder} has {key}={theirs[key]}, which model.py does not compute; "
                    f"it has {' or '.join(map(str, values))}"
                )
        found = {ours: theirs[key] for ours, key in self.family.keys.items()}
        found |= {"mlp_width": found["mlp_width"] or 0, "embedding_norm": False, "rope_scaling": ()}
        found |= self.family.switches | {"activation": activations[found["activation"]]}
        if self.family is GPT2 and found["norm_eps"] == Config(norm="layer", norm_eps=0).eps:
            found["norm_eps"] = 0.0  # as runs that predate the setting have it
        if rope:
            found["rope_base"] = float(rope["rope_theta"])
        if rope.get("rope_type") == "llama3":
            found["rope_scaling"] = tuple(float(rope[key]) for key in LLAMA3)
        masks = ["window" if "sliding" in x else "causal" for x in theirs.get("layer_types") or ()]
        if "window" in masks:
            found |= {"mask": ",".join(masks), "window": theirs["sliding_window"]}
        return Config().group("model") | found

    def weights(self, cfg: Config) -> dict[str, Tensor]:
        """Under our names, in float32. What the files hold besides is refused."""
        index, names = self.folder / "model.safetensors.index.json", {"model.safetensors"}
        if index.exists() and not (self.folder / "model.safetensors").exists():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        if missing := sorted(name for name in names if not (self.folder / name).exists()):
            raise UserError(f"{self.folder} lacks {missing[0]}; only safetensors files are read")
        stored, base = {}, self.family.names["norm"].partition(".")[0] + "."
        for file in (open_tensors(self.folder / name) for name in names):
            for name in (name for name in file.keys() if not UNUSED.search(name)):  # noqa: SIM118
                whole = name if name.startswith((base, "lm_head.")) else base + name
                stored[whole] = file.get_tensor(name)
        found = {}
        for name in our_names(self.family, cfg):
            try:
                parts = [stored.pop(theirs) for theirs in their_names(self.family, name)]
            except KeyError:
                continue  # this model has none; if ours has, load_weights says so
            whole = torch.cat(parts) if len(parts) > 1 else parts[0]
            found[name] = flip(self.family, name, whole).float()
        head, table = stored.get("lm_head.weight"), found.get("token_embedding")
        if head is not None and table is not None and head.float().equal(table):
            del stored["lm_head.weight"]  # a tied head, stored twice
        if absent := [i for i in range(cfg.n_layer) if f"blocks.{i}.attn.qkv.weight" not in found]:
            raise UserError(f"{self.folder} lacks layer {absent[0]}, which its config.json has")
        if stored:
            raise UserError(f"{self.folder} has weights that model.py lacks, such as {min(stored)}")
        return found
