"""Generate text, under the mask that the model was trained with unless --mask names another.

python sample.py --init_from=RUN_DIR --prompt="def parse("
python sample.py --init_from=gpt2 --prompt_file=story.txt --num_samples=4
python sample.py --init_from=HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt="Why is ice cold?"
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

import torch
from torch import Tensor

from attention import facts
from attention.kvcache import Decoder
from config import Config
from data.objective import Objective
from model import GPT
from system import cli
from system.errors import UserError, one_line_errors, say
from system.machine import naming_memory

SEPARATOR = "---------------"


def pick(logits: Tensor, cfg: Config, generator: torch.Generator) -> Tensor:
    """(B, vocabulary) logits to (B, 1) tokens."""
    if cfg.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    vocab_size = logits.shape[-1]
    logits, tokens = logits.topk(min(cfg.top_k or vocab_size, vocab_size), sorted=cfg.top_p < 1)
    logits = logits - logits.amax(-1, keepdim=True)
    p = (logits / max(cfg.temperature, 1e-30)).softmax(-1)
    if cfg.top_p < 1:
        p[:, 1:] *= p.cumsum(-1)[:, :-1] < cfg.top_p
    # One uniform draw for each sample, where torch.multinomial makes one for each token.
    cumulative = p.cumsum(-1)
    draw = torch.rand(len(p), 1, generator=generator, device=p.device) * cumulative[:, -1:]
    return tokens.gather(-1, torch.searchsorted(cumulative, draw))


@torch.inference_mode()
def generate(
    model: GPT, prompt: list[int], cfg: Config, unused: Tensor, progress: float = 1.0
) -> Iterator[list[int]]:
    """Yields the next token of each sample. The ids in `unused` are never drawn."""
    device, masks = model.head_weight.device, facts.layer_masks(cfg)
    generator = torch.Generator(device).manual_seed(cfg.seed)
    objective, unused = Objective.of(cfg), unused.to(device)

    def read(context: Tensor, done: int) -> Decoder:
        """Starts afresh from `context`, whose last `done` or fewer tokens were generated."""
        T = context.shape[1]
        prefix, holds_to = objective.decoding_prefix(T, done)
        size = min(cfg.block_size, holds_to or cfg.block_size, T + cfg.max_new_tokens - done)
        return Decoder(model, masks, context, prefix, size, progress)

    context = torch.tensor(prompt[-cfg.block_size :], device=device).expand(cfg.num_samples, -1)
    decoder = read(context, 0)
    for done in range(1, cfg.max_new_tokens + 1):
        tokens = pick(decoder.logits.index_fill(1, unused, -torch.inf), cfg, generator)
        yield tokens[:, 0].tolist()
        context = torch.cat([context, tokens], dim=1)
        if context.shape[1] > cfg.block_size:  # keep the newer half, as if a piece began there
            context = context[:, -max(1, cfg.block_size // 2) :]
            decoder = read(context, done)
        elif context.shape[1] > decoder.size:
            decoder = read(context, done)
        elif done < cfg.max_new_tokens:
            decoder.feed(tokens)


def read_prompt(cfg: Config) -> str:
    if cfg.prompt and cfg.prompt_file:
        raise UserError("give prompt or prompt_file, not both")
    try:
        return Path(cfg.prompt_file).read_text("utf-8-sig") if cfg.prompt_file else cfg.prompt
    except UnicodeDecodeError as error:
        raise UserError(f"{cfg.prompt_file} is not UTF-8 ({error}); save it as that") from None


def sample(given: dict[str, Any]) -> None:
    from nanomask import load  # its models turn text into tokens, and call `generate` above

    model = load(given.pop("init_from", ""), **given)
    prompt, steps, started = read_prompt(model.cfg), [], time.perf_counter()
    echo = "" if model.cfg.chat else prompt
    print(echo, end="", flush=True)
    for texts in model.stream(prompt):
        print(texts[0], end="", flush=True)
        steps.append(texts)
    print()
    for i in range(1, model.cfg.num_samples):
        print(SEPARATOR, echo + "".join(texts[i] for texts in steps), sep="\n")
    count, seconds = model.generated, time.perf_counter() - started
    say(f"{count} tokens under mask={model.cfg.mask}, {count / seconds:,.1f} tokens/s")


if __name__ == "__main__":
    with one_line_errors(), naming_memory("lower num_samples or max_new_tokens"):
        sample(cli.Parser(__doc__, cli.SAMPLE_KEYS).settings())
