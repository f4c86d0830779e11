"""The built-in tasks. Add your own here, and train on it with --data=task:its_name.

A task draws one prompt and its answer from `rng`. Its `size` is the task_size setting, if given.
"""

from collections.abc import Callable
from random import Random
from string import ascii_lowercase, ascii_uppercase

from config import Config
from system.errors import UserError

Pair = tuple[str, str]
TASKS: dict[str, Callable[..., Pair]] = {}
PATIENCE = 10_000  # draws in a row without a new prompt


def task(function: Callable[..., Pair]) -> Callable[..., Pair]:
    TASKS[function.__name__] = function
    return function


@task
def recall(rng: Random, size: int = 16) -> Pair:
    """Up to `size` keys with a value each, and at least half as many: cXfQaB?f gives Q."""
    keys = rng.sample(ascii_lowercase, rng.randint((size + 1) // 2, size))
    values = {key: rng.choice(ascii_uppercase) for key in keys}
    asked = rng.choice(keys)
    return "".join(key + values[key] for key in keys) + "?" + asked, values[asked]


@task
def odd_one_out(rng: Random, size: int = 6) -> Pair:
    """Up to `size` letters twice and one once, shuffled: dkxdk= gives x."""
    odd, *twice = rng.sample(ascii_lowercase, 1 + rng.randint(1, size))
    letters = [odd, *twice, *twice]
    rng.shuffle(letters)
    return "".join(letters) + "=", odd


@task
def addition(rng: Random, size: int = 3) -> Pair:
    """Two numbers of up to `size` digits, and their sum backwards: 57+68= gives 521."""
    while True:
        a, b = rng.randrange(10**size), rng.randrange(10**size)
        if len(str(max(a, b))) < size or rng.random() < 0.1:  # else long ones are nearly all
            return sum_backwards(a, b)


def sum_backwards(a: int, b: int) -> Pair:
    return f"{a}+{b}=", str(a + b)[::-1]


ALWAYS_TRAINED = {"addition": dict(sum_backwards(a, b) for a in range(10) for b in range(10))}


def examples(name: str, cfg: Config, held_out: bool) -> list[Pair]:
    """No prompt comes twice. The held-out ones are drawn first, so task_examples leaves them."""
    if name not in TASKS:
        raise UserError(f"task:{name} is not in data/tasks.py; use {', '.join(TASKS)}, or add it")
    rng, size = Random(0), [cfg.task_size] if cfg.task_size else []
    always = ALWAYS_TRAINED.get(name, {})
    wanted = cfg.task_val_examples + (0 if held_out else max(0, cfg.task_examples - len(always)))
    drawn: dict[str, str] = {}
    while len(drawn) < wanted:
        for _ in range(PATIENCE):
            try:
                prompt, answer = map(str, TASKS[name](rng, *size))
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"task:{name} fails at task_size={cfg.task_size}: {error}"
                ) from None
            if prompt not in drawn and prompt not in always:
                drawn[prompt] = answer
                break
        else:
            raise UserError(
                f"task:{name} gives only about {len(drawn):,} distinct prompts; raise task_size, "
                "or lower task_examples and task_val_examples"
            )
    pairs = list(drawn.items())
    return (
        pairs
        if held_out
        else [*pairs[cfg.task_val_examples :], *always.items()][: cfg.task_examples]
    )
