"""A frozen chat model with a LoRA adapter: its replies, and their log-probabilities."""

import contextlib
import copy
import math
import re
import shutil
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..messages.errors import RunError, notify
from .branches import Branches, places_for
from .loading import import_extra, load
from .prompts import QUESTION, Chat, Prompt, Said, Tokens
from .tool_calls import Message
from .trees import Tree, packs

WITHOUT_GRADIENTS = 2  # times as many tokens of prompts fit a pass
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
        self._branches: dict[bool, bool] = {}

    def prompt(self, messages: Sequence[Said], tools: Sequence[Any] = ()) -> Prompt:
        """By the model's own template. Messages are as `gpu_envs.conversation` gives them, and tools JSON schemas."""
        return self._chat.prompt(messages, tools)

    def encode(self, reply: str | Message) -> Tokens:
        """A reply's tokens, with the one that ends the turn."""
        return self._chat.reply(reply) if isinstance(reply, str) else self._chat.reply_with_calls(reply)

    def decode(self, reply: Sequence[int]) -> str:
        """A reply's text."""
        return self._chat.decode(reply)

    def read_calls(self, reply: Sequence[int]) -> str | Message:
        """Where there are tools: a reply's text, or the assistant's message with its `tool_calls`."""
        return self._chat.read(reply)

    def has_ended(self, reply: Sequence[int]) -> bool:
        """False if the reply was cut at its longest length."""
        return reply[-1] in self._chat.ends

    def passes(self, prompts: Sequence[Prompt], replies: Sequence[Sequence[Tokens]], times: int = 1) -> list[list[int]]:
        """The indices of the prompts, in lists that each fit one pass. A prompt's replies stay together."""
        items = [
            (index, prompt if prompt.pictures else None, [prompt.tokens + reply[:-1] for reply in own])
            for index, (prompt, own) in enumerate(zip(prompts, replies, strict=True))
        ]
        return list(packs(items, times * self.pass_tokens))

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
        # Drawn beforehand, so that a reply does not depend on which others share its pass.
        shape = len(prompts), max_tokens
        points = torch.rand(shape, generator=generator, dtype=torch.float64) if generator else None
        for indices in self.passes(prompts, [[()]] * len(prompts), WITHOUT_GRADIENTS):
            longest = max(self.require_room(prompts[index], max_tokens) for index in indices)
            shares = self._can_share(prompts[indices[0]], longest)
            branches = shares and self._can_branch(prompts[indices[0]])
            for part in [indices] if shares else [[x] for x in indices]:
                own = None if points is None else points[part]
                written = self._write([prompts[index] for index in part], max_tokens, temperature, own, branches)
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
        """With its tokenizer, as peft and transformers read them. The folder appears whole or not at all."""
        partial = folder.with_name(folder.name + ".partial")
        try:
            self._network.save_pretrained(partial, save_embedding_layers=False)
            (self._chat.processor or self._chat.tokenizer).save_pretrained(partial)
            (partial / "README.md").unlink(missing_ok=True)  # an empty form
            for weights in partial.glob("*.safetensors"):  # which only their owner could read
                shutil.copymode(partial / "adapter_config.json", weights)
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
            first = prompt if sees else self.prompt([QUESTION | {"content": "Name a colour."}])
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

    def _can_branch(self, prompt: Prompt) -> bool:
        """A model with an attention of its own gets `Branches` wrong, and keeps to the slower tree."""
        if (sees := bool(prompt.pictures)) not in self._branches:
            first, self._branches[sees] = prompt if sees else self.prompt([QUESTION]), False
            with contextlib.suppress(RuntimeError, ValueError, TypeError, LookupError, AttributeError):
                written = self._write(
                    [first] * 3, 4, 2.0, torch.linspace(0.05, 0.95, 12).double().view(3, 4), True, ends=()
                )
                scored = self._score([(first, reply, 2.0) for reply, _ in written])
                gap = (torch.cat([*scored]) - torch.cat([log_probs for _, log_probs in written])).abs().max()
                self._branches[sees] = bool(gap < SAME_LOG_PROB[self.dtype] / 2)
        return self._branches[sees]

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
        self,
        prompts: Sequence[Prompt],
        max_tokens: int,
        temperature: float,
        points: Tensor | None,
        branching: bool,
        ends: Container[int] | None = None,
    ) -> list[tuple[Tokens, Tensor]]:
        """Replies that are alike so far are at one node, so they too are computed once."""
        tree, ends = Tree(), self._chat.ends if ends is None else ends
        at = {index: tree.add(prompt.tokens)[-1] for index, prompt in enumerate(prompts)}
        nodes = sorted(set(at.values()))
        logits, cache = self._forward(tree, 0, nodes, prompts[0], cache=None)
        if cache is None:
            raise RunError(f"{self.name} keeps no cache, which generation needs: use --score-actions.")
        if branching:
            branches = Branches(cache, torch.from_numpy(~tree.ancestors()[nodes]).to(self.device), len(at), max_tokens)
        tokens: list[list[int]] = [[] for _ in prompts]
        log_probs: list[list[float]] = [[] for _ in prompts]
        while True:
            row_of, first = {node: row for row, node in enumerate(nodes)}, len(tree)
            rows = torch.tensor([row_of[node] for node in at.values()], device=self.device)
            after, length = (logits / temperature).log_softmax(1), len(tokens[next(iter(at))])
            drawn = after.argmax(1)[rows] if points is None else draw(after[rows], points[list(at), length])
            tree.close()  # a reply may go on as another's prompt does, whose logits were not kept
            for index, token, log_prob in zip(list(at), drawn.tolist(), after[rows, drawn].tolist(), strict=True):
                tokens[index].append(token)
                log_probs[index].append(log_prob)
                if token in ends or len(tokens[index]) == max_tokens:
                    del at[index]
                else:
                    at[index] = tree.add([token], at[index])[0]
            if not (nodes := list(range(first, len(tree)))):
                return [(tuple(x), torch.tensor(y, device=self.device)) for x, y in zip(tokens, log_probs, strict=True)]
            if branching:
                places = places_for([row_of[tree.parents[node]] for node in nodes])
                nodes = [node for _, node in sorted(zip(places, nodes, strict=True))]
                branches.follow([row_of[tree.parents[node]] for node in nodes])
                logits = self._advance(tree, nodes, branches)
            else:
                logits, cache = self._forward(tree, first, nodes, prompts[0], cache=cache)

    def _advance(self, tree: Tree, nodes: Sequence[int], branches: Branches) -> Tensor:
        tokens, depths = (
            torch.tensor([[x[node] for node in nodes]], device=self.device) for x in (tree.tokens, tree.depths)
        )
        with branches.attending(self._network.config.get_text_config()):
            return self._network(input_ids=tokens, position_ids=depths, use_cache=False).logits[0].float()


def draw(log_probs: Tensor, points: Tensor) -> Tensor:
    """By one uniform number for each row, where `torch.multinomial` would take one for every word of the vocabulary."""
    mass = log_probs.exp().cumsum(1, dtype=torch.float64)
    point = points[:, None].to(mass.device) * mass[:, -1:]
    return torch.searchsorted(mass, point, right=True)[:, 0].clamp(max=mass.shape[1] - 1)


def text_layers(network: Any) -> str:
    """A pattern for the linear layers of the decoder, without the output layer or any that images go through."""
    decoder, head = network.get_decoder(), network.get_output_embeddings()
    inside = {id(module) for module in decoder.modules() if module is not head}
    linear = [
        name for name, x in network.named_modules() if id(x) in inside and type(x).__name__ in ("Linear", "Conv1D")
    ]
    return "|".join(sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in linear}))
