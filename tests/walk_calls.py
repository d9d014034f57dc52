"""Make public calls in a random order, with random settings: `walk_calls.py N_SEEDS [FIRST_SEED]`.

Each call works or raises an error of the kind that explains itself. None may end the process.
"""

import contextlib
import itertools
import math
import pickle
import random
import sys
import warnings

import stored

from llama_cpp import LlamaGrammar, LlamaRAMCache
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

N_CALLS = 25
SETTINGS = {  # the usual value first
    "embedding": [False, True, True, True],
    "pooling_type": [-1, 0, 1, 2, 3, 4, 9],
    "attention_type": [-1, 0, 1],
    "logits_all": [False, True],
    "n_ctx": [256, 512],
    "n_batch": [32, 8, 1, -1],
    "n_ubatch": [32, 4],
    "flash_attn": [False, True],
    "type_k": [0, 1, 8, 12, 99],
    "n_checkpoints": [8, 0],
    "vocab_only": [False, False, True],
}
GETTERS = ("n_ctx", "n_embd", "n_vocab", "pooling_type", "token_bos", "token_eos", "token_nl", "reset")


class Walk:
    """Each public method is one step."""

    def __init__(self, rng, states):
        self.rng, self.states, self.streams = rng, states, []
        options = {name: rng.choice(values) if rng.random() < 0.4 else values[0] for name, values in SETTINGS.items()}
        print(options)
        self.llama = stored.load(self._drafter(), **options)

    def _drafter(self):
        meddler = lambda tokens: self._meddle([1, 2])  # noqa: E731
        return self.rng.choice(
            [None, None, stored.draft(), stored.draft(window=16), LlamaPromptLookupDecoding(), meddler]
        )

    def _meddle(self, result):
        """What a callback might do to the model that calls it."""
        if self.rng.random() < 0.1:
            with contextlib.suppress(ValueError, RuntimeError):
                self.rng.choice([self.llama.close, self.llama.reset, self.eval, self.embed, self.load_state])()
        return result

    def _text(self):
        return stored.PROMPT[: self.rng.choice([0, 1, 7, 49])] * self.rng.choice([1, 1, 1, 6])

    def _tokens(self):
        return self.rng.choice([[], [-1], [10**6], [5] * 300, *[list(range(self.rng.randint(1, 40)))] * 6])

    def _sampling(self):
        choices = {
            "grammar": [LlamaGrammar.from_string(f'root ::= "{text}"') for text in ("ab", "é")],
            "logits_processor": [[lambda _, logits: self._meddle(logits)], [lambda _, logits: logits - math.inf]],
            "top_k": [0, -1],
            "mirostat_mode": [1, 2],
            "repeat_penalty": [0.0, 1.2],
        }
        return {name: self.rng.choice(values) for name, values in choices.items() if self.rng.random() < 0.2}

    def complete(self):
        options = {"logprobs": self.rng.choice([None, None, 2]), "echo": self.rng.random() < 0.3, "max_tokens": 4}
        self.llama(self._text(), **options, **self._sampling())

    def chat(self):
        self.llama.create_chat_completion([{"role": "user", "content": self._text()}], max_tokens=3)

    def start_stream(self):
        self.streams.append(self.llama.generate(self._tokens(), reset=self.rng.random() < 0.7, **self._sampling()))
        next(self.streams[-1])

    def resume_stream(self):
        if self.streams:
            list(itertools.islice(self.rng.choice(self.streams[-2:]), 3))

    def eval(self):
        self.llama.eval(self._tokens())

    def sample(self):
        self.llama.sample(idx=self.rng.choice([None, None, 0, -1, 999]), **self._sampling())

    def embed(self):
        self.llama.create_embedding([self._text() for _ in range(self.rng.randrange(4))])

    def tokenize(self):
        self.llama.tokenizer().decode(self.llama.tokenize(self._text().encode() + b"\xff") + self._tokens())

    def ask(self):
        getattr(self.llama, self.rng.choice(GETTERS))()

    def save_state(self):
        self.states.append(pickle.loads(pickle.dumps(self.llama.save_state())))

    def load_state(self):
        self.llama.load_state(self.rng.choice(self.states[-4:]))

    def set_attribute(self):
        values = {"draft_model": self._drafter(), "n_tokens": self.rng.choice([0, 3, 60, 999]), "n_batch": 64}
        setattr(self.llama, *self.rng.choice([*values.items(), ("cache", LlamaRAMCache())]))

    def close(self):
        if self.rng.random() < 0.3:
            self.llama.close()


def main(n_seeds, first_seed=0):
    warnings.simplefilter("ignore")
    steps, n_worked = [step for name, step in vars(Walk).items() if not name.startswith("_")], 0
    for seed in range(first_seed, first_seed + n_seeds):
        print("seed", seed, flush=True)
        rng = random.Random(seed)
        with contextlib.suppress(ValueError):  # settings that are refused
            walk = Walk(rng, [stored.old_state(), stored.new_state(n_ctx=512)])
            for step in rng.choices(steps, k=N_CALLS):
                print(step.__name__, end=" ", flush=True)
                with contextlib.suppress(ValueError, RuntimeError):
                    step(walk)
                    n_worked += 1
            walk.llama.close()
    assert n_worked > n_seeds * N_CALLS / 4
    print(f"\n{n_seeds} seeds passed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
