"""Run lm-evaluation-harness on any model of ours, with each context as a prefix mask's prefix.

python -m tools.harness --model nanomask --model_args pretrained=RUN,mask=window --tasks hellaswag
"""

import sys
from typing import Any

if __name__ == "__main__":
    from system.errors import before_slow_imports

    before_slow_imports()

from nanomask import load
from system.errors import UserError, one_line_errors

try:
    from lm_eval import utils
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
except ModuleNotFoundError as error:
    failure = SystemExit if __name__ == "__main__" else ImportError
    raise failure(f'{error}; lm-eval is an extra: pip install ".[eval]" in a clone') from None


class Harness(TemplateLM):
    """Takes what nanomask.load takes. Requests are packed, so a batch size has no effect."""

    def __init__(self, pretrained: str = "", add_bos_token: bool = True, **settings: Any) -> None:
        super().__init__()
        self.add_bos_token = add_bos_token
        self.model = load(
            pretrained, **{k: v for k, v in settings.items() if "batch_size" not in k}
        )

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.lead  # lm-eval reads it in place of an empty context

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.identity

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.model.tokenizer.chat(chat_history, answered=not add_generation_prompt)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False or not self.add_bos_token:
            return self.model.tokenizer.encode(string).tolist()
        return self.model.encode(string)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        return self.model.score_all([(context, answer) for _, context, answer in requests])

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        totals, size = [], self.model.cfg.block_size
        for request in requests:
            tokens = self.tok_encode(*request.args)
            windows = utils.get_rolling_token_windows(tokens, self.eot_token_id, size, 1)
            scores = self.model.score_all(list(map(utils.make_disjoint_window, windows)))
            totals.append(sum(score for score, _ in scores))
        return totals

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        answers = []
        for seed, request in enumerate(requests, self.model.cfg.seed):
            context, asked = request.args[0], normalize_gen_kwargs(request.args[1])
            settings = {"temperature": 0, "top_k": 0, "top_p": 1}
            settings = {key: asked.get(key, default) for key, default in settings.items()}
            settings |= {"max_new_tokens": asked["max_gen_toks"], "seed": seed}
            if unknown := asked.keys() - {*settings, "until", "max_gen_toks", "do_sample"}:
                raise UserError(f"the task generates with {min(unknown)}, which sample.py lacks")
            room = max(0, self.model.cfg.block_size - asked["max_gen_toks"])
            context = self.tok_encode(context)[-room:]  # as lm-eval cuts it for any other model
            text, until = "", list(filter(None, asked["until"]))
            for (more,) in self.model.stream(context, **settings):
                text += more
                if any(stop in text for stop in until):
                    break
            answers.append(postprocess_generated_text(text, until, None))
        return answers


if __name__ == "__main__":
    register_model("nanomask")(Harness)
    if not any(argument.startswith("--device") for argument in sys.argv):
        sys.argv.append("--device=auto")  # lm-eval's own default is cuda:0
    with one_line_errors():
        cli_evaluate()
