"""A frozen chat model with a LoRA adapter: its replies, and their log-probabilities."""

import contextlib
import copy
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..messages.errors import RunError, notify
from .loading import import_extra, load
from .prompts import Chat, Message, Prompt, Tokens
from .trees import Tree, packs

SAME_LOG_PROB = {torch.float32: 0.01, torch.bfloat16: 0.5}


class LanguageModel(nn.Module):
    """Its parameters and its `state_dict` are the adapter's alone. At most `pass_tokens` go through it at once."""

    _network: Any

    def __init__(
        self,
        name: str,
        device: torch.device | str = "cpu",
        *,
        lora_rank: int = 8,
        pass_tokens: int = 768,
        precision: str = "fp32",
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.device, self.pass_tokens = name, torch.device(device), pass_tokens
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        base, tokenizer, processor = load(name, self.device, self.dtype, pass_tokens, trust_remote_code)
        self._chat = Chat(name, tokenizer, processor, base.generation_config.eos_token_id)
        text = base.config.get_text_config()
        self.context: float = getattr(text, "max_position_embeddings", None) or math.inf
        self._window: float = getattr(text, "sliding_window", None) or math.inf
        peft, pattern = import_extra("peft"), text_layers(base)
        lora = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=pattern, task_type="CAUSAL_LM")
        self._hold(peft.get_peft_model(base, lora).eval())
        self._shares: dict[bool, bool] = {}  # whether trees work, without images and with them

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """Each message is a role, its text, and its images."""
        return self._chat.prompt(messages)

    def encode(self, reply: str) -> Tokens:
        """A reply's tokens, with the one that ends the turn."""
        return self._chat.reply(reply)

    def decode(self, reply: Sequence[int]) -> str:
        """A reply's text."""
        return self._chat.decode(reply)

    def has_ended(self, reply: Sequence[int]) -> bool:
        """False if the reply was cut at its longest length."""
        return reply[-1] in self._chat.ends

    def passes(self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Tokens]]) -> list[list[int]]:
        """The indices of the prompts, in lists that each fit one pass. A prompt's replies stay together."""
        items = [
            (index, prompt if prompt.pictures else None, [prompt.tokens + reply[:-1] for reply in own])
            for index, (prompt, own) in enumerate(zip(prompts, replies, strict=True))
        ]
        return list(packs(items, self.pass_tokens))

    def log_probs(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Tokens]], temperatures: Sequence[float] = ()
    ) -> list[list[Tensor]]:
        """For each of each prompt's replies, the log-probability of every token of the reply, and of no other."""
        results: list[list[Tensor]] = [[] for _ in prompts]
        for indices in self.passes(prompts, replies):
            pairs = [(index, prompts[index], reply) for index in indices for reply in replies[index]]
            longest = max(self.require_room(prompt, len(reply)) for _, prompt, reply in pairs)
            for part in [pairs] if self._can_share(pairs[0][1], longest) else [[pair] for pair in pairs]:
                scored = self._score([(x, reply, temperatures[i] if temperatures else 1.0) for i, x, reply in part])
                for (index, _, _), values in zip(part, scored, strict=True):
                    results[index].append(values)
        return results

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Prompt], max_tokens: int, temperature: float, generator: torch.Generator | None
    ) -> list[tuple[Tokens, Tensor]]:
        """Each reply with its tokens' log-probabilities. With no generator, which is the CPU's, it is the likeliest."""
        results: dict[int, tuple[Tokens, Tensor]] = {}
        for indices in self.passes(prompts, [[()]] * len(prompts)):
            longest = max(self.require_room(prompts[index], max_tokens) for index in indices)
            for part in [indices] if self._can_share(prompts[indices[0]], longest) else [[x] for x in indices]:
                written = self._write([prompts[index] for index in part], max_tokens, temperature, generator)
                results |= zip(part, written, strict=True)
        return [results[index] for index in range(len(prompts))]

    @contextlib.contextmanager
    def base(self) -> Iterator[None]:
        """Inside it, this is the pretrained model."""
        with torch.no_grad(), self._network.disable_adapter():
            yield

    def twin(self) -> Self:
        """A copy for another thread, with an adapter of its own over the same frozen weights."""
        frozen = {id(weights): weights for weights in self._network.parameters() if not weights.requires_grad}
        return copy.deepcopy(self, frozen | {id(self._chat): self._chat})

    def save_adapter(self, folder: Path) -> None:
        """As `peft.PeftModel.from_pretrained` reads it. The folder appears whole or not at all."""
        partial = folder.with_name(folder.name + ".partial")
        try:
            self._network.save_pretrained(partial, save_embedding_layers=False)
            (partial / "README.md").unlink(missing_ok=True)  # an empty form
            shutil.rmtree(folder, ignore_errors=True)
            partial.replace(folder)
        except OSError as error:
            raise RunError(f"Could not write {folder}: {error.strerror}.") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _hold(self, network: Any) -> None:
        vars(self)["_network"] = network  # not as a submodule, which would put the frozen weights in every checkpoint
        own = {name.replace(".", "/"): x for name, x in network.named_parameters() if x.requires_grad}
        self.adapter = nn.ParameterDict(own)

    def require_room(self, prompt: Prompt, reply_tokens: int) -> int:
        """Returns their length. Nothing is ever cut to fit."""
        if (length := len(prompt.tokens) + reply_tokens) > self.context:
            raise RunError(
                f"A prompt of {len(prompt.tokens):,} tokens and a reply of {reply_tokens:,} do not fit the context of "
                f"{self.name}, which is {self.context:,}. Lower --history or --max-new-tokens, shorten the "
                "observations, or use another --model."
            )
        return length

    def _can_share(self, prompt: Prompt, longest: int) -> bool:
        """A model with recurrent layers, or positions of its own, gets a tree wrong. So the first one is checked."""
        if (sees := bool(prompt.pictures)) not in self._shares:
            first = prompt if sees else self.prompt([("user", "Name a colour.", ())])
            pairs = [(first, self.encode(text), 1.0) for text in ("There are so many to choose from.", "Red, or blue.")]
            with torch.no_grad():
                alone, together = self._score(pairs[1:])[0], None
                with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError):
                    together = self._score(pairs)[1]
            self._shares[sees] = together is not None and bool(
                (together - alone).abs().max() < SAME_LOG_PROB[self.dtype]
            )
            if not self._shares[sees]:
                notify(f"{self.name} cannot share a prompt among replies, so they pass one by one, which is slower.")
        return self._shares[sees] and longest <= self._window

    def _forward(self, tree: Tree, first: int, keep: Sequence[int], prompt: Prompt, **cache: Any) -> tuple[Tensor, Any]:
        """The logits after the nodes in `keep`. Those before `first` are in the cache."""
        tokens, depths = (torch.tensor([each[first:]], device=self.device) for each in (tree.tokens, tree.depths))
        inputs: dict[str, Any] = {}
        for name, value in {} if first else prompt.pictures.items():
            if value.shape == (1, len(prompt.tokens)):  # a mark for each token, which is 0 for text
                value = nn.functional.pad(value, (0, len(tree) - len(prompt.tokens)))
            inputs[name] = value.to(self.device, self.dtype if value.is_floating_point() else None)
        if tree.depths[-1] < len(tree) - 1:  # it has branches
            mask = np.where(tree.ancestors(first), np.float32(0), np.float32(torch.finfo(torch.bfloat16).min))
            inputs |= {"attention_mask": torch.from_numpy(mask)[None, None].to(self.device, self.dtype)}
            inputs |= {"position_ids": depths}
        rows = torch.tensor(keep, device=self.device) - first
        output = self._network(input_ids=tokens, logits_to_keep=rows, use_cache=bool(cache), **cache, **inputs)
        logits = output.logits[0] if output.logits.shape[1] == len(keep) else output.logits[0, rows]
        return logits.float(), getattr(output, "cache", None)

    def _score(self, asked: Sequence[tuple[Prompt, Tokens, float]]) -> Sequence[Tensor]:
        """Each is a prompt, a reply and a temperature. The output layer runs only where a reply has a token."""
        tree, rows, row_of = Tree(), [], dict[tuple[int, float], int]()
        for prompt, reply, temperature in asked:
            nodes = tree.add(prompt.tokens + reply[:-1])[-len(reply) :]
            rows += [row_of.setdefault((node, temperature), len(row_of)) for node in nodes]
        logits, _ = self._forward(tree, 0, [node for node, _ in row_of], asked[0][0])
        logits = logits / logits.new_tensor([temperature for _, temperature in row_of])[:, None]
        index, tokens = torch.tensor([rows, [x for _, reply, _ in asked for x in reply]], device=self.device)
        return (logits[index, tokens] - logits.logsumexp(1)[index]).split([len(reply) for _, reply, _ in asked])

    def _write(
        self, prompts: Sequence[Prompt], max_tokens: int, temperature: float, generator: torch.Generator | None
    ) -> list[tuple[Tokens, Tensor]]:
        """Replies that are alike so far are at one node, so they too are computed once."""
        tree, first, cache = Tree(), 0, None
        at = {index: tree.add(prompt.tokens)[-1] for index, prompt in enumerate(prompts)}
        tokens: list[list[int]] = [[] for _ in prompts]
        log_probs: list[list[float]] = [[] for _ in prompts]
        while at:
            keep = sorted(set(at.values()))
            logits, cache = self._forward(tree, first, keep, prompts[0], cache=cache)
            if cache is None:
                raise RunError(f"{self.name} keeps no cache, which generation needs: use --score-actions.")
            after = dict(zip(keep, (logits / temperature).log_softmax(1), strict=True))
            rows, first = torch.stack([after[node] for node in at.values()]), len(tree)
            drawn = draw(rows, generator)
            tree.close()  # a reply may go on as another's prompt does, whose logits were not kept
            taken = rows.gather(1, drawn[:, None])[:, 0]
            for index, token, log_prob in zip(list(at), drawn.tolist(), taken.tolist(), strict=True):
                tokens[index].append(token)
                log_probs[index].append(log_prob)
                if token in self._chat.ends or len(tokens[index]) == max_tokens:
                    del at[index]
                else:
                    at[index] = tree.add([token], at[index])[0]
        return [(tuple(own), torch.tensor(x, device=self.device)) for own, x in zip(tokens, log_probs, strict=True)]


def draw(log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
    """One random number for each row, where `torch.multinomial` would take one for every word of the vocabulary."""
    if generator is None:
        return log_probs.argmax(1)
    mass = log_probs.exp().double().cumsum(1)
    point = torch.rand(len(mass), 1, generator=generator, dtype=torch.float64).to(mass.device) * mass[:, -1:]
    return torch.searchsorted(mass, point, right=True)[:, 0].clamp(max=mass.shape[1] - 1)


def text_layers(network: Any) -> str:
    """A pattern for the linear layers of the decoder, without the output layer or any that images go through."""
    decoder, head = network.get_decoder(), network.get_output_embeddings()
    inside = {id(module) for module in decoder.modules() if module is not head}
    linear = [
        name for name, x in network.named_modules() if id(x) in inside and type(x).__name__ in ("Linear", "Conv1D")
    ]
    return "|".join(sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in linear}))
