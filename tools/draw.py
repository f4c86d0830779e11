"""Draw the attention weights of each layer and head on a prompt.

python -m tools.draw --init_from=RUN_DIR --prompt="def f(x): return x" --picture=attention.png
"""

import warnings
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from nanomask import load
from sample import read_prompt
from system import cli
from system.errors import UserError, one_line_errors

MOST_TOKENS, LABELLED = 512, 32


def chosen(name: str, given: str, count: int) -> list[int]:
    picked = [text.strip() for text in given.split(",") if text.strip()]
    if not all(text.isdecimal() and int(text) < count for text in picked):
        raise UserError(f"{name}={given} is impossible: give numbers from 0 to {count - 1}")
    return list(map(int, picked or range(count)))


def draw(picture: str = "attention.png", layers: str = "", heads: str = "", **given: Any) -> None:
    model = load(given.pop("init_from", ""), **given)
    cfg, ids = model.cfg, model.encode(read_prompt(model.cfg))
    if not 2 <= len(ids) <= MOST_TOKENS:
        raise UserError(f"the prompt has {len(ids)} tokens; give --prompt with 2 to {MOST_TOKENS}")
    rows, columns = chosen("layers", layers, cfg.n_layer), chosen("heads", heads, cfg.n_head)
    weights, labelled = model.attention(ids).numpy(), len(ids) <= LABELLED
    labels = [repr(model.tokenizer.decode([token]) or "EOT")[1:-1] for token in ids]
    style: Any = {"fontsize": 6, "parse_math": False}

    # Each panel is an image inside one pair of axes, since hundreds of axes take a minute to draw.
    side, inches = len(ids) * 1.08, max(1.6, 0.1 * len(ids)) if labelled else 2.0
    figure = Figure(figsize=(len(columns) * inches + 1.5, len(rows) * inches + 1.5))
    axes = figure.add_subplot(frame_on=False)
    for y, layer in enumerate(rows):
        for x, head in enumerate(columns):
            box = x * side, x * side + len(ids), y * side + len(ids), y * side
            image = axes.imshow(weights[layer, head], "Blues", PowerNorm(0.5, 0, 1), extent=box)
    axes.set(xlim=(0, len(columns) * side), ylim=(len(rows) * side, 0))
    for axis, count in ((axes.xaxis, len(columns)), (axes.yaxis, len(rows))):
        places = [n * side + i + 0.5 for n in range(count) for i in range(len(ids))]
        axis.set_ticks(*((places, labels * count) if labelled else ([], [])), **style)
    axes.tick_params("x", rotation=90)
    for x, head in enumerate(columns):
        axes.text((x + 0.46) * side, -0.04 * side, f"head {head}", ha="center")
    for y, layer in enumerate(rows):
        axes.text(
            len(columns) * side, (y + 0.46) * side, f"layer {layer}", va="center", rotation=-90
        )
    axes.set_title(f"mask={cfg.mask}: queries down, keys across", pad=24, parse_math=False)
    figure.colorbar(
        image,
        axes.inset_axes(
            (len(columns) * side + 0.2 * side, 0, 0.05 * side, len(ids)), transform=axes.transData
        ),
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # a glyph that the font lacks
            figure.savefig(
                picture, format=Path(picture).suffix[1:] or "png", dpi=110, bbox_inches="tight"
            )
    except ValueError as error:
        raise UserError(f"picture={picture}: {error}") from None
    print(f"Wrote {picture}")


if __name__ == "__main__":
    with one_line_errors():
        parser = cli.Parser(__doc__, cli.SAMPLE_KEYS)
        parser.add_argument("--picture", metavar="FILE", help="(default: attention.png)")
        parser.add_argument("--layers", metavar="0,5", help="by default all")
        parser.add_argument("--heads", metavar="0,1", help="by default all")
        draw(**parser.settings())
