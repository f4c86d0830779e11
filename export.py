"""Write a run as a folder that transformers' AutoModelForCausalLM and AutoTokenizer load.

python export.py RUN_DIR --out_dir=DIR
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from attention.facts import band, layer_masks
from attention.kernels import plan_tiled
from config import Config
from data.layout import Layout
from data.tokenizer_json import tokenizer_files
from model import GPT, RMS_EPS, ROPE_BASE
from store import gpt2
from store.behaviour import deviation
from store.settings import resolve
from system import cli
from system.errors import UserError, one_line_errors
from system.files import replacing, write_text

Converted = tuple[dict[str, Any], dict[str, Tensor]]  # config.json and the weights
NO_EXPORT = "transformers cannot run the edited model, so use sample.py"
QWEN3_SWITCHES = {
    "rope": True,
    "norm": "rms",
    "qk_norm": True,
    "activation": "relu2",
    "bias": False,
}


def layer_windows(cfg: Config, progress: float) -> list[int | None]:
    """None for a layer that sees its whole past."""
    masks = layer_masks(cfg)
    widths = {mask: band(mask, progress) for mask in set(masks)}
    for mask, width in widths.items():
        if width is None:
            raise UserError(
                f"mask={mask.name} is neither causal nor a sliding window, so transformers would "
                "run this model wrongly; use sample.py"
            )
    return [None if widths[mask] == cfg.block_size else widths[mask] for mask in masks]


def to_qwen3(model: GPT, windows: list[int | None]) -> Converted:
    cfg, ours = model.cfg, model.state_dict()
    sizes = set(filter(None, windows))
    if len(sizes) > 1:
        raise UserError(f"the layers have windows of {sorted(sizes)}, and Qwen3 has just one size")
    tied = cfg.tie_embeddings and not cfg.embedding_norm
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": cfg.n_embd,
        "intermediate_size": len(ours["blocks.0.mlp.up.weight"]),
        "num_hidden_layers": cfg.n_layer,
        "num_attention_heads": cfg.n_head,
        "num_key_value_heads": cfg.kv_heads,
        "head_dim": cfg.head_dim,
        "hidden_act": "relu",
        "max_position_embeddings": cfg.block_size,
        "rms_norm_eps": RMS_EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
        "layer_types": ["sliding_attention" if w else "full_attention" for w in windows],
        "use_sliding_window": bool(sizes),
        "sliding_window": max(sizes, default=None),
        "tie_word_embeddings": tied,
    }
    table = model.embed(torch.arange(model.vocab_size)).detach()  # with its norm folded in
    theirs = {"model.embed_tokens": table, "model.norm": ours["norm.weight"]}
    if not tied:
        theirs["lm_head"] = model.head_weight.detach()
    for i, block in enumerate(model.blocks):
        own = {name.removesuffix(".weight"): w for name, w in block.state_dict().items()}
        q, k, v = own["attn.qkv"].split([cfg.n_embd, *[cfg.kv_heads * cfg.head_dim] * 2])
        layer = {
            "input_layernorm": own["attn_norm"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.q_norm": own["attn.q_norm"],
            "self_attn.k_norm": own["attn.k_norm"],
            "self_attn.o_proj": own["attn.out"],
            "post_attention_layernorm": own["mlp_norm"],
            "mlp.gate_proj": own["mlp.up"],  # relu(x) * x is relu(x) squared
            "mlp.up_proj": own["mlp.up"],
            "mlp.down_proj": own["mlp.out"],
        }
        theirs |= {f"model.layers.{i}.{name}": weight for name, weight in layer.items()}
    return config, {f"{name}.weight": weight for name, weight in theirs.items()}


def to_gpt2(model: GPT, windows: list[int | None]) -> Converted:
    cfg = model.cfg
    if any(windows) or cfg.kv_heads != cfg.n_head:
        raise UserError("transformers' GPT-2 has no sliding window and no n_kv_head; use sample.py")
    config = gpt2.ASSUMED | {"architectures": ["GPT2LMHeadModel"], "n_positions": cfg.block_size}
    config |= {"n_layer": cfg.n_layer, "n_head": cfg.n_head, "n_embd": cfg.n_embd}
    config |= {"embd_pdrop": cfg.dropout, "resid_pdrop": cfg.dropout, "attn_pdrop": 0.0}
    ours = model.state_dict().items()
    return config, {f"transformer.{gpt2.their_name(n)}": gpt2.flip(n, w) for n, w in ours}


@torch.no_grad()
def prove(model: GPT, folder: Path, windows: list[int | None], progress: float) -> None:
    """transformers must give our logits, on a text that reaches beyond the window."""
    from transformers import AutoModelForCausalLM, logging  # a slow import

    logging.disable_progress_bar()
    cfg, longest = model.cfg, max(window or 0 for window in windows)
    size = min(cfg.block_size, longest + 128)
    tokens = torch.randint(model.vocab_size, (1, size), generator=torch.Generator().manual_seed(0))
    layout = Layout.of(torch.tensor([size]), torch.tensor([1]), size).at(progress)
    attends = [plan_tiled(mask, layout, torch.device("cpu")) for mask in layer_masks(cfg)]
    ours = model.logits(model.states(tokens, layout.position, attends)[:, -128:])
    try:
        theirs = AutoModelForCausalLM.from_pretrained(folder)(tokens, logits_to_keep=128).logits
    except RuntimeError as error:
        raise UserError(f"transformers cannot load these weights ({error}); {NO_EXPORT}") from None
    if off := deviation(theirs, ours):
        raise UserError(f"transformers' logits are up to {off:.2g} from ours; {NO_EXPORT}")


def export(run: str, out_dir: Path, allow_edits: bool = False) -> None:
    cfg, start = resolve({"init_from": run, "allow_edits": allow_edits})
    if cfg.group("model").items() >= QWEN3_SWITCHES.items():
        convert = to_qwen3
    elif cfg.group("model").items() >= gpt2.SWITCHES.items():
        convert = to_gpt2
    else:
        switches = ", ".join(f"{key}={getattr(cfg, key)}" for key in gpt2.SWITCHES)
        raise UserError(f"neither Qwen3 nor GPT-2 has this model's mixture: {switches}")
    if (out_dir / "config.json").exists():
        raise UserError(f"{out_dir} already holds a model; remove it or choose another out_dir")
    model, tokenizer = start.model(cfg, copy=False).eval(), start.tokenizer(cfg)
    windows = layer_windows(cfg, start.progress)
    try:
        config, weights = convert(model, windows)
    except KeyError as error:
        raise UserError(f"model.py no longer has the weight {error}; {NO_EXPORT}") from None
    config |= {"vocab_size": tokenizer.vocab_size, "dtype": "float32"}
    config |= {"bos_token_id": tokenizer.eot, "eos_token_id": tokenizer.eot}

    # config.json comes last, so that an interrupted export is neither loaded nor in the way.
    files = tokenizer_files(tokenizer, cfg.block_size) | {"config.json": config}
    nearest = next(path for path in (out_dir, *out_dir.absolute().parents) if path.is_dir())
    with TemporaryDirectory(prefix=".export", dir=nearest) as name:
        staging = Path(name)
        separate = {name: weight.contiguous().clone() for name, weight in weights.items()}
        with replacing(staging / "model.safetensors") as partial:
            save_file(separate, partial, {"format": "pt"})
        for name, content in files.items():
            write_text(staging / name, json.dumps(content, ensure_ascii=False))
        prove(model, staging, windows, start.progress)
        out_dir.mkdir(parents=True, exist_ok=True)
        for name in ("model.safetensors", *files):
            (staging / name).replace(out_dir / name)
    print(f"Wrote {config['architectures'][0]} to {out_dir}; transformers gives our logits")


if __name__ == "__main__":
    with one_line_errors():
        given, runs = cli.Parser(__doc__, ["out_dir", "allow_edits"]).read()
        if len(runs) != 1 or not given.get("out_dir"):
            raise UserError("name one run and a folder: export.py RUN_DIR --out_dir=DIR")
        export(runs[0], Path(given["out_dir"]), given.get("allow_edits", False))
