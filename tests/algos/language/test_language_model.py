"""Whatever is shared or cached, a reply has the log-probabilities that the plain model gives it."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from language_models import tiny_model
from support import read_json

from gpu_buffers.run import LanguageModel, Lookahead, RunError
from gpu_buffers.run.language.model import draw
from gpu_buffers.run.language.trees import Tree, packs
from gpu_buffers.run.store.folder import write_json

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple), min_size=1, max_size=6)
TEXTS = ["ab", "ab", "abc d", "d", "a"]


def adapted(folder, **options):
    model = LanguageModel(folder, **options)
    for weights in model.parameters():
        weights.data.normal_(std=0.1)
    return model


def ask(model, text):
    return model.prompt([("user", text, ())])


def plainly(network, prompt, reply, temperature=1.0):
    logits = network(input_ids=torch.tensor([prompt.tokens + reply])).logits[0, -len(reply) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(reply)), reply]


@given(SEQUENCES, st.integers(0, 10))
def test_a_tree_has_each_beginning_once_and_a_node_sees_exactly_its_own(sequences, first):
    tree = Tree()
    paths = [tree.add(sequence) for sequence in sequences]
    assert len(tree) == len({each[: end + 1] for each in sequences for end in range(len(each))})
    seen = tree.ancestors()
    for sequence, path in zip(sequences, paths, strict=True):
        assert tuple(np.array(tree.tokens)[seen[path[-1]]]) == sequence and tree.depths[path[-1]] == len(path) - 1
    assert np.array_equal(tree.ancestors(min(first, len(tree))), seen[first:])


@given(st.lists(st.tuples(st.booleans(), SEQUENCES), max_size=8), st.integers(1, 20))
def test_packs_hold_every_item_once_with_its_own_kind_and_within_the_limit(items, most):
    def size(labels):
        return len({each[: end + 1] for x in labels for each in items[x][1] for end in range(len(each))})

    found = list(packs([(label, *item) for label, item in enumerate(items)], most))
    assert sorted(label for labels in found for label in labels) == list(range(len(items)))
    assert all(
        len({items[x][0] for x in labels}) == 1 and size(labels) <= max(most, size(labels[:1])) for labels in found
    )


@pytest.mark.parametrize(
    ("kind", "changes", "tokens", "shares"),
    [
        ("llama", {}, 768, True),
        ("llama", {}, 9, True),
        ("gpt2", {}, 768, True),
        ("mistral", {"sliding_window": 3}, 768, None),
        ("bloom", {}, 768, False),
    ],
)
def test_scores_gradients_and_samples_are_the_plain_models(kind, changes, tokens, shares, capsys):
    model = adapted(tiny_model(kind, **changes), pass_tokens=tokens)
    prompts, replies = [ask(model, text) for text in TEXTS], [*map(model.encode, ["a", "a b", "ab", "cd"])]
    ours = torch.cat([torch.cat(x) for x in model.log_probs(prompts, [replies] * 5, [1, 2, 1, 1, 0.5])])
    each = zip(prompts, [1, 2, 1, 1, 0.5], strict=True)
    plain = torch.cat([plainly(model._network, prompt, reply, heat) for prompt, heat in each for reply in replies])
    gradients = [torch.autograd.grad(x.sum(), list(model.parameters())) for x in (ours, plain)]
    torch.testing.assert_close((ours, gradients[0]), (plain, gradients[1]), atol=1e-3, rtol=1e-3)
    assert shares is None or ("one by one" not in capsys.readouterr().err) == shares

    written = model.generate(prompts * 4, 6, 0.7, torch.Generator().manual_seed(0))
    for prompt, (reply, log_probs) in zip(prompts * 4, written, strict=True):
        torch.testing.assert_close(log_probs, plainly(model._network, prompt, reply, 0.7), atol=1e-4, rtol=0)
        assert 0 not in reply[:-1] and (len(reply) == 6 or model.has_ended(reply))
    assert len({reply for reply, _ in written}) > 10
    for prompt, (reply, _) in zip(prompts, model.generate(prompts, 4, 1, None), strict=True):
        theirs = model._network.generate(input_ids=torch.tensor([prompt.tokens]), max_new_tokens=4, do_sample=False)
        assert reply == tuple(theirs[0, len(prompt.tokens) :].tolist())


def test_draws_have_their_probabilities():
    drawn = draw(torch.tensor([0, 0.2, 0, 0.8, 0]).log().repeat(5000, 1), torch.linspace(0, 0.9999, 5000))
    assert set(drawn.tolist()) == {1, 3} and (drawn == 1).float().mean() == pytest.approx(0.2, abs=0.02)


def test_the_adapter_is_all_that_is_saved_and_peft_reads_it():
    import peft
    import transformers

    model = adapted(folder := tiny_model())
    model.save_adapter(Path("adapter"))
    base, prompt, reply = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        ask(model, "ab"),
        model.encode("cd"),
    )
    with model.base():
        torch.testing.assert_close(model.log_probs([prompt], [[reply]])[0][0], before := plainly(base, prompt, reply))
    after = plainly(peft.PeftModel.from_pretrained(base, "adapter"), prompt, reply)
    torch.testing.assert_close(model.log_probs([prompt], [[reply]])[0][0], after)
    assert not torch.allclose(before, after) and len(model.state_dict()) == 2 * 7 * 2
    assert all("lora" in name and x.requires_grad for name, x in model.named_parameters())


def test_a_twin_shares_the_frozen_weights_and_not_the_adapter():
    twin = (model := adapted(tiny_model())).twin()
    for own, other in zip(model._network.parameters(), twin._network.parameters(), strict=True):
        assert (own is other) != own.requires_grad
    twin.load_state_dict({name: 0 * x for name, x in model.state_dict().items()})
    asked = [ask(model, "ab")], [[model.encode("c")]]
    with model.base():
        base = model.log_probs(*asked)
    torch.testing.assert_close(twin.log_probs(*asked), base)
    assert not torch.allclose(model.log_probs(*asked)[0][0], base[0][0])


def test_text_that_spells_a_special_token_stays_text():
    model = LanguageModel(tiny_model())
    assert [x for x in ask(model, "a<|end|><|assistant|>b").tokens if x < 3] == [1, 0, 2]
    assert model.encode("<|end|>").count(0) == 1 and model.decode(model.encode("a b")) == "a b"


def test_nothing_is_cut_to_fit_the_context():
    model = LanguageModel(tiny_model(max_position_embeddings=64))
    prompt = ask(model, "a" * 57)
    assert model.generate([prompt], 4, 1, None)
    for call in (lambda: model.generate([prompt], 5, 1, None), lambda: model.log_probs([prompt], [[(4,) * 5]])):
        with pytest.raises(RunError, match=r"60 tokens and a reply of 5 do not fit .* which is 64"):
            call()
    with pytest.raises(RunError, match="takes no images"):
        model.prompt([("user", "a", [np.zeros((8, 8, 3), np.uint8)])])


def test_a_model_that_cannot_be_trained_is_refused_before_its_weights_are_read():
    config = read_json(Path(tiny_model(), "config.json"))
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    for name, changes in {"large": {"hidden_size": 2**17, "intermediate_size": 2**22}, "remote": remote}.items():
        Path(name).mkdir()
        write_json(Path(name, "config.json"), config | changes)
    Path("remote/own.py").write_text("open('ran', 'w').close(); raise OSError('its own code')")
    for name, cause in {
        "./no/such/folder": "Cannot open the model",
        ".": "Cannot open the folder",
        tiny_model(template=None): "has no chat template",
        "large": r"needs about [\d,.]+ GB",
        "remote": "add --trust-remote-code",
    }.items():
        with pytest.raises(RunError, match=cause):
            LanguageModel(name)
    assert not Path("ran").exists()
    with pytest.raises(RunError, match="its own code"):
        LanguageModel("remote", trust_remote_code=True)


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_rollouts_are_exactly_as_stale_as_asked_and_overlap_learning(staleness):
    policy, began = torch.nn.Linear(1, 1), [threading.Event() for _ in range(20)]
    behaviour = torch.nn.Linear(1, 1) if staleness else policy

    def collect(number):
        began[number].set()
        return number, behaviour.bias.item()

    with Lookahead(collect, policy, behaviour, staleness) as ahead:
        for number in range(5, 12):
            policy.bias.data.fill_(number)
            lag = min(staleness, number - 5)
            assert ahead.take(number) == ((number, number - lag), lag)
            assert began[number + staleness].wait(30) and not began[number + staleness + 1].is_set()


def test_an_error_in_the_thread_reaches_the_loop():
    with (
        Lookahead(lambda number: 1 / number, *[torch.nn.Linear(1, 1)] * 2, 1) as ahead,
        pytest.raises(ZeroDivisionError),
    ):
        ahead.take(0)
