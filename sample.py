"""Generate text, under the mask that the model was trained with unless --mask names another.

python sample.py --init_from=RUN_DIR --prompt="def parse("
python sample.py --init_from=gpt2 --prompt_file=story.txt --num_samples=4
"""

import codecs
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attention import facts
from attention.kvcache import Decoder
from config import Config
from data.objective import Objective
from model import GPT
from store.settings import resolve
from store.start import Start
from system import cli
from system.errors import UserError, one_line_errors, say
from system.machine import Machine, naming_memory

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
    objective = Objective.of(cfg)

    def read(context: Tensor, done: int) -> Decoder:
        """Starts afresh from `context`, whose last `done` or fewer tokens were generated."""
        T = context.shape[1]
        prefix, holds_to = objective.decoding_prefix(T, done)
        size = min(cfg.block_size, holds_to or cfg.block_size, T + cfg.max_new_tokens - done)
        return Decoder(model, masks, context, prefix, size, progress)

    context = torch.tensor(prompt[-cfg.block_size :], device=device).repeat(cfg.num_samples, 1)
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


def load(cfg: Config, start: Start, machine: Machine) -> GPT:
    model = start.model(cfg, copy=False).to(machine.device).eval()
    for module in model.modules():
        if isinstance(module, nn.Linear):  # cast once, and not again for every token
            module.to(machine.dtype)
    return model


def read_prompt(cfg: Config) -> str:
    if cfg.prompt and cfg.prompt_file:
        raise UserError("give prompt or prompt_file, not both")
    try:
        return Path(cfg.prompt_file).read_text("utf-8-sig") if cfg.prompt_file else cfg.prompt
    except UnicodeDecodeError as error:
        raise UserError(f"{cfg.prompt_file} is not UTF-8 ({error}); save it as that") from None


def sample(given: dict[str, Any]) -> None:
    if not given.get("init_from"):
        raise UserError("name a model: --init_from=RUN_DIR or --init_from=gpt2")
    cfg, start = resolve(given)
    tokenizer, machine = start.tokenizer(cfg), Machine(cfg)
    model = load(cfg, start, machine)

    # Our runs saw end-of-text before every document; GPT-2 is usually prompted without it.
    text = read_prompt(cfg)
    lead = [tokenizer.eot] if start.checkpoint or not text else []
    prompt = lead + tokenizer.encode(text).tolist()
    if len(prompt) > cfg.block_size:
        say(f"the model reads the last {cfg.block_size} of {len(prompt)} prompt tokens")
    spelling = tokenizer.token_bytes
    unused = [token for token, chars in enumerate(spelling) if not chars and token != tokenizer.eot]

    samples: list[list[int]] = [[] for _ in range(cfg.num_samples)]
    live, started = set(range(cfg.num_samples)), time.perf_counter()
    stream = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span tokens
    print(text, end="", flush=True)
    never = torch.tensor(unused).long().to(machine.device)
    for tokens in generate(model, prompt, cfg, never, start.progress):
        live -= {i for i in live if tokens[i] == tokenizer.eot}
        for i in live:
            samples[i].append(tokens[i])
        if 0 in live:
            print(stream.decode(spelling[tokens[0]]), end="", flush=True)
        if not live:
            break
    print(stream.decode(b"", final=True))
    for tokens in samples[1:]:
        print(SEPARATOR)
        print(text + b"".join(spelling[token] for token in tokens).decode("utf-8", "replace"))
    count, seconds = sum(map(len, samples)), time.perf_counter() - started
    say(f"{count} tokens under mask={cfg.mask}, {count / seconds:,.1f} tokens/s")


if __name__ == "__main__":
    with one_line_errors(), naming_memory("lower num_samples or max_new_tokens"):
        sample(cli.Parser(__doc__, cli.SAMPLE_KEYS).settings())
