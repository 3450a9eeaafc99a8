"""Chat models of a few thousand random weights, and text environments that they can learn."""

import functools
import os
import tempfile

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
LETTERS = "abcdABCD.? \n"
PRINTABLE = "".join(map(chr, range(32, 127))).replace("#", "") + "\n"


@functools.cache
def tiny_model(kind="llama", template=TEMPLATE, letters=LETTERS, **changes):
    """The folder of one. Each of a few characters is a token, and all others are one token."""
    import tokenizers
    import transformers

    marks = ["<|end|>", "<|user|>", "<|assistant|>"]
    vocabulary = {word: number for number, word in enumerate([*marks, "#", *letters])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="#"))
    inner.add_special_tokens(marks)
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=marks[0], chat_template=template)
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.2, **changes)
    folder = tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Repeat(gymnasium.Env):
    """Shows a letter in each turn. It pays at the end, if every reply has started with that turn's letter."""

    observation_space = action_space = spaces.Text(100)

    def __init__(self, turns=1, listed=False, padding=0):
        self.turns, self.padding = turns, "." * padding
        self.info = {"admissible_actions": ["a", "b", "c c"]} if listed else {}

    def show(self):
        self.letter = str(self.np_random.choice(["a", "b"]))
        return self.padding + self.letter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = []
        return self.show(), self.info

    def step(self, action):
        self.right.append(action.startswith(self.letter))
        won, over = all(self.right), len(self.right) == self.turns
        return self.show(), float(won and over), over, False, self.info | {"is_success": won}


class Picture(Repeat):
    observation_space = spaces.Dict({"goal": spaces.Text(100), "view": spaces.Box(0, 255, (8, 8, 3), np.uint8)})

    def show(self):
        super().show()
        return {"goal": "Which?", "view": np.full((8, 8, 3), 255 * (self.letter == "a"), np.uint8)}


class Unseeded(Repeat):
    def show(self):
        return os.urandom(8).hex()
