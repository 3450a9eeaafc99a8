"""Tools go through a model's own chat template, or through the lines that are added to one without them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from language_models import PRINTABLE, TEMPLATE, tiny_model

from gpu_buffers.run import LanguageModel, RunError
from gpu_buffers.run.language.tool_calls import PROBE, PROBE_TOOLS, CallReader, assistant

SHOWN = "{% if tools %}<|user|>{{ tools | tojson }}<|end|>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}FORM{% endfor %}<|end|>"
NATIVE = SHOWN + TEMPLATE.replace("<|end|>", CALLS)
FORMS = {
    "tagged": "<call>{{ c.function | tojson }}</call>",
    "bare": "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
}
ASKED = [{"role": "user", "content": "Go."}]
VALUES = st.recursive(st.text() | st.integers() | st.none(), lambda inner: st.lists(inner, max_size=3), max_leaves=4)
CALL = st.fixed_dictionaries({"name": st.text(min_size=1), "arguments": st.dictionaries(st.text(), VALUES, max_size=2)})


def model_with(form):
    return LanguageModel(tiny_model(template=NATIVE.replace("FORM", form) if form else TEMPLATE, letters=PRINTABLE))


def tagged(message):
    return message["content"] + "".join(f"<call>{json.dumps(x['function'])}</call>" for x in message["tool_calls"])


@given(st.text("ab {}\n"), st.lists(CALL, min_size=1, max_size=3), st.integers(0, 200))
def test_written_calls_are_read_back_and_a_cut_reply_invents_none(content, calls, length):
    reader, text = CallReader("model", tagged), tagged(assistant(content, calls))
    assert reader.calls_in(text) == (content, calls)
    found = reader.calls_in(text[:length])[1]
    assert found in (calls[: len(found)], [{"name": "", "arguments": {}}])


@pytest.mark.parametrize(
    "inside", ["", "{", '{"name": 3}', '{"name": "a", "arguments": [1]}', '{"name": "a", "x": NaN}']
)
def test_a_faulty_call_has_no_name_and_keeps_its_text(inside):
    assert CallReader("model", tagged).calls_in(f"<call>{inside}") == (
        f"<call>{inside}",
        [{"name": "", "arguments": {}}],
    )


@pytest.mark.parametrize("form", [*FORMS.values(), None])
def test_a_reply_is_what_the_template_writes_and_a_result_has_its_role(form):
    model, message = model_with(form), assistant("", [PROBE])
    prompt, reply = model.prompt(ASKED, PROBE_TOOLS), model.encode(message)
    later = model.prompt([*ASKED, message, {"role": "tool", "name": "probe", "content": "Rain."}], PROBE_TOOLS)
    assert model.read_calls(reply) == message and model.read_calls(model.encode("No call.")) == "No call."
    assert later.tokens[: len(prompt.tokens + reply)] == prompt.tokens + reply
    assert "Look." in model.decode(prompt.tokens) and "<|tool|>Rain." in model.decode(later.tokens)


def test_the_exported_tokenizer_gives_the_prompts_of_training():
    import transformers

    (model := model_with(None)).save_adapter(Path("adapter"))
    exported, original = map(transformers.AutoTokenizer.from_pretrained, ("adapter", model.name))
    for tokenizer, tools in ((exported, PROBE_TOOLS), (exported, ()), (original, ())):
        given = tokenizer.apply_chat_template(ASKED, tools=list(tools) or None, add_generation_prompt=True)
        assert tuple(given["input_ids"]) == model.prompt(ASKED, tools).tokens


def test_a_template_that_would_lose_something_is_refused():
    with pytest.raises(RunError, match="another form than JSON"):
        model_with("<call>{{ c.function.name }}()</call>").prompt(ASKED, PROBE_TOOLS)
    deaf = LanguageModel(tiny_model(template=TEMPLATE.replace("in messages", "in messages if m.role != 'system'")))
    with pytest.raises(RunError, match="leaves out system messages"):
        deaf.prompt([{"role": "system", "content": "a"}, *ASKED])
