"""Write a run as a folder that transformers' AutoModelForCausalLM and AutoTokenizer load.

python export.py RUN_DIR --out_dir=DIR
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import torch
from safetensors.torch import save_file
from torch import Tensor

from attention.facts import band
from config import Config
from data.vocabulary import to_transformers
from model import GPT
from nanomask import Model, load
from store.behaviour import deviation
from store.pretrained import ACTIVATIONS, FAMILIES, GPT2, LLAMA3, QWEN3, flip, their_names
from system import cli
from system.errors import UserError, one_line_errors
from system.files import sync

NO_EXPORT = "transformers cannot run the edited model, so use sample.py or nanomask.load"


def layer_windows(model: Model) -> list[int | None]:
    """None for a layer that sees its whole past."""
    widths = [band(mask, model.progress) for mask in model.masks]
    if None in widths:
        raise UserError(
            f"mask={model.masks[widths.index(None)].name} is neither causal nor a sliding window, "
            "so transformers would run this model wrongly; use sample.py or nanomask.load"
        )
    return [None if width == model.cfg.block_size else width for width in widths]


def in_their_terms(model: GPT) -> tuple[Config, dict[str, Tensor]]:
    """The same function without the two things that no family has."""
    cfg, weights = model.cfg, model.state_dict()
    if cfg.embedding_norm:
        weights["head"] = model.head_weight.detach()
        weights["token_embedding"] = model.embed(torch.arange(model.vocab_size)).detach()
        cfg = replace(cfg, tie_embeddings=False)
    if cfg.rope and cfg.activation == "relu2" and not cfg.gated:  # relu(x) * x is relu(x) squared
        weights |= {name: torch.cat([w, w]) for name, w in weights.items() if ".mlp.up." in name}
        cfg = replace(cfg, gated=True, activation="relu")
    width = weights["blocks.0.mlp.out.weight"].shape[1]
    return replace(cfg, mlp_width=width, norm_eps=cfg.eps), weights


def their_config(cfg: Config, windows: list[int | None]) -> dict[str, Any]:
    ours = cfg.group("model") | {"block_size": cfg.block_size}
    ours["n_kv_head"] = cfg.kv_heads % cfg.n_head  # 0 unless heads are grouped
    kinds = [kind for kind, family in FAMILIES.items() if ours.items() >= family.switches.items()]
    if not kinds:
        switches = ", ".join(f"{key}={ours[key]}" for key in GPT2.switches)
        raise UserError(f"none of {', '.join(FAMILIES)} has this model's mixture: {switches}")
    family, sizes = FAMILIES[kinds[0]], sorted(set(filter(None, windows)))
    if len(sizes) > (family is QWEN3):
        has = "just one size" if family is QWEN3 else "no sliding window"
        raise UserError(f"the layers have windows of {sizes}, and {kinds[0]} has {has}")
    ours |= dict(n_kv_head=cfg.kv_heads, head_size=cfg.head_dim)
    ours["activation"] = ACTIVATIONS[cfg.activation]
    config: dict[str, Any] = {"architectures": [family.architecture], "model_type": kinds[0]}
    config |= family.assumed | {theirs: ours[key] for key, theirs in family.keys.items()}
    if family is GPT2:
        return config | dict(embd_pdrop=cfg.dropout, resid_pdrop=cfg.dropout, attn_pdrop=0.0)
    rope = {"rope_type": "llama3" if cfg.rope_scaling else "default", "rope_theta": cfg.rope_base}
    rope |= {k: int(v) if k.startswith("original") else v for k, v in zip(LLAMA3, cfg.rope_scaling)}
    if sizes:
        config |= {"use_sliding_window": True, "sliding_window": sizes[0]}
        config["layer_types"] = ["sliding_attention" if w else "full_attention" for w in windows]
    return config | {"rope_parameters": rope}


def their_weights(cfg: Config, ours: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    family = FAMILIES[kind]
    theirs: dict[str, Tensor] = {}
    qkv = [heads * cfg.head_dim for heads in (cfg.n_head, cfg.kv_heads, cfg.kv_heads)]
    for name, weight in ours.items():
        names = their_names(family, name)
        parts = weight.split(qkv) if len(names) == 3 else weight.chunk(len(names))
        theirs |= {n: flip(family, name, x).contiguous().clone() for n, x in zip(names, parts)}
    return theirs


@torch.no_grad()
def prove(model: Model, folder: Path, windows: list[int | None]) -> None:
    """transformers must give our logits, on a text that reaches beyond the window."""
    from transformers import AutoModelForCausalLM, logging  # a slow import

    logging.disable_progress_bar()
    size = min(model.cfg.block_size, max(window or 0 for window in windows) + 128)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.gpt.vocab_size, (1, size), generator=seeded)
    try:
        theirs = AutoModelForCausalLM.from_pretrained(folder)(tokens, logits_to_keep=128).logits
    except RuntimeError as error:
        raise UserError(f"transformers cannot load these weights ({error}); {NO_EXPORT}") from None
    if off := deviation(theirs[0], model.logits(tokens[0].tolist())[-128:]):
        raise UserError(f"transformers' logits are up to {off:.2g} from ours; {NO_EXPORT}")


def export(run: str, out_dir: Path, allow_edits: bool = False) -> None:
    if (out_dir / "config.json").exists():
        raise UserError(f"{out_dir} already holds a model; remove it or choose another out_dir")
    model = load(run, allow_edits=allow_edits, device="cpu")
    windows, vocabulary = layer_windows(model), model.tokenizer.vocabulary
    try:
        cfg, ours = in_their_terms(model.gpt)
        config = their_config(cfg, windows)
        weights = their_weights(cfg, ours, config["model_type"])
    except KeyError as error:
        raise UserError(f"model.py has gained or lost the weight {error}; {NO_EXPORT}") from None
    config |= {"vocab_size": model.gpt.vocab_size, "eos_token_id": vocabulary.eot}
    config |= {"bos_token_id": vocabulary.lead, "dtype": "float32"}
    options: dict[str, Any] = {"model_max_length": cfg.block_size}
    options["model_input_names"] = ["input_ids", "attention_mask"]
    if model.leads and not model.tokenizer.has_template:  # which may spell bos_token itself
        options["add_bos_token"] = True
        if vocabulary.backend:
            options["bos_token"] = model.tokenizer.decode([vocabulary.lead])

    nearest = next(path for path in (out_dir, *out_dir.absolute().parents) if path.is_dir())
    with TemporaryDirectory(prefix=".export", dir=nearest) as name:
        staging = Path(name)
        to_transformers(vocabulary, **options).save_pretrained(staging)
        save_file(weights, staging / "model.safetensors", {"format": "pt"})
        stops = {"bos_token_id": vocabulary.lead, "eos_token_id": sorted(model.stops)}
        (staging / "generation_config.json").write_text(json.dumps(stops))
        (staging / "config.json").write_text(json.dumps(config, indent=1))
        prove(model, staging, windows)
        if taken := [f.name for f in staging.iterdir() if (out_dir / f.name).exists()]:
            raise UserError(f"{out_dir} already holds {taken[0]}; choose another out_dir")
        out_dir.mkdir(parents=True, exist_ok=True)
        # config.json comes last, so that an interrupted export is never loaded.
        for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
            sync(file)
            file.replace(out_dir / file.name)
    print(f"Wrote {config['architectures'][0]} to {out_dir}; transformers gives our logits")


if __name__ == "__main__":
    with one_line_errors():
        given, runs = cli.Parser(__doc__, ["out_dir", "allow_edits"]).read()
        if len(runs) != 1 or not given.get("out_dir"):
            raise UserError("name one run and a folder: export.py RUN_DIR --out_dir=DIR")
        export(runs[0], Path(given["out_dir"]), given.get("allow_edits", False))
