"""Chat templates, against Transformers' own `apply_chat_template`."""

import datetime
import json
import warnings

import pytest
import tiny
import torch

import pdsf_lens as pdsf
from pdsf_lens import cli, storage
from pdsf_lens.models import chat

# Each has the traits of its family that matter here, on the tiny tokenizer's special tokens.
TEMPLATES = {
    "llama3": """{{ bos_token }}<|start|>system
Today: {{ date_string or strftime_now("%d %b %Y") }}
{% if messages[0].role == "system" %}{{ messages[0].content | trim }}{% endif %}<|end|>
{%- for m in messages if m.role != "system" %}<|start|>{{ m.role }}

{{ m.content | trim }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant

{% endif %}""",
    "gemma": """{{ bos_token }}{% for m in messages %}
{%- if m.role == "system" and not fold %}{{ raise_exception("System role not supported") }}
{%- endif %}<|start|>{{ m.role | replace("assistant", "model") }}
{{ m.content | trim }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>model
{% endif %}""",
    "qwen3": """{% for m in messages %}<|start|>{{ m.role }}
{% if m.role == "assistant" and loop.last %}<think></think>{% endif %}{{ m.content }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}""",
    "gpt-oss": """<|start|>system Date: {{ strftime_now("%Y-%m-%d") }}
Reasoning: {{ reasoning_effort or "medium" }}<|end|>
{%- for m in messages %}<|start|>{{ m.role | replace("system", "developer") }}
{%- if m.role == "assistant" %} final{% endif %}: {{ m.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "no special tokens": """{% for m in messages %}
{%- if m.role == "user" %}[INST] {{ m.content }} [/INST]
{%- else %} {{ m.content }}{{ ending }}{% endif %}{% endfor %}""",
}
OPTIONS = {
    "llama3": {"date_string": "26 Jul 2024"},
    "gemma": {"fold": True},
    "qwen3": {"enable_thinking": False},
    "gpt-oss": {"reasoning_effort": "low"},
    "no special tokens": {"ending": "."},
}
USER, SYSTEM = {"role": "user", "content": "Pick one."}, {"role": "system", "content": "Be brief."}
REPLY = {"role": "assistant", "content": "I pick ("}


@pytest.fixture(scope="module")
def talker():
    return tiny.bridge()


@pytest.fixture
def fit(talker, prompts):
    def under(template, **options):
        talker.tokenizer.chat_template = TEMPLATES.get(template, template)
        return pdsf.fit(talker, prompts[:6], **options)

    return under


def ids_of(lens, prompt):
    given = prompt if isinstance(prompt, str) else pdsf.PromptSet.from_messages([prompt])
    return lens.inputs(given)["input"][0].tolist()


def theirs(lens, messages, **options):
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return lens.model.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def on_day(monkeypatch, *day):
    class Day(datetime.date):
        @classmethod
        def today(cls):
            return cls(*day)

    monkeypatch.setattr(chat, "date", Day)


@pytest.mark.parametrize("family", TEMPLATES)
def test_ids_equal_those_of_transformers(fit, family):
    lens, options = fit(family), OPTIONS[family]
    assert ids_of(lens, "Pick one.") == ids_of(lens, [USER]) == theirs(lens, [USER])
    ongoing = ids_of(lens, [USER, REPLY])
    assert ongoing == theirs(lens, [USER, REPLY], continue_final_message=True)
    assert lens.model.tokenizer.decode(ongoing).endswith("I pick (")
    lens = fit(family, chat=options, system="Be brief.")
    expected = theirs(lens, [SYSTEM, USER], **options)
    assert ids_of(lens, "Pick one.") == ids_of(lens, [USER]) == expected
    assert ids_of(lens, [SYSTEM, USER]) == expected
    assert (lens.provenance["system"], lens.provenance["chat"]) == ("Be brief.", True)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_template_and_bos_are_never_doubled(fit, family):
    lens = fit(family)
    tokenizer, expected = lens.model.tokenizer, theirs(lens, [USER])
    text, bos = tokenizer.decode(expected), tokenizer.bos_token
    for given in (text, text.removeprefix(bos), bos + "Pick one."):
        assert ids_of(lens, given) == expected
    assert ids_of(lens, text + "So") == expected + tokenizer.encode("So", add_special_tokens=False)
    mention = {"role": "user", "content": "What are <|start|> and [/INST] for?"}
    assert ids_of(lens, mention["content"]) == theirs(lens, [mention])


def test_plain_text_gets_one_bos(fit):
    lens = fit(None, prepend_bos=True)
    assert ids_of(lens, "<|endoftext|>Hi") == ids_of(lens, "Hi") and ids_of(lens, "Hi")[0] == 0


def test_a_system_prompt_that_cannot_be_used_is_refused(fit):
    with pytest.raises(pdsf.Refusal, match=r"no system role.*user's message.*not supported"):
        fit("gemma", system="Be brief.")
    with pytest.raises(pdsf.Refusal, match="drops the system prompt"):
        fit("{{ messages[-1].content }}:", system="Terse, please.")
    with pytest.raises(pdsf.Refusal, match="needs a chat template"):
        fit(None, system="Be brief.")
    with pytest.warns(pdsf.LensWarning, match="gets no system prompt"):
        ids_of(fit("qwen3", system="Be brief."), "<|start|>user")
    with pytest.warns(pdsf.LensWarning, match="no option 'thinking_on'"):
        fit("qwen3", chat={"thinking_on": False})


def test_the_date_is_pinned_at_the_fit(fit, monkeypatch, tmp_path):
    on_day(monkeypatch, 2026, 7, 26)
    lens = fit("gpt-oss")
    before, path = ids_of(lens, "Hi"), lens.save(tmp_path / "lens")
    assert "2026-07-26" in lens.model.tokenizer.decode(before)
    on_day(monkeypatch, 2031, 1, 9)
    assert ids_of(pdsf.Lens.load(path, lens.model), "Hi") == ids_of(lens, "Hi") == before
    assert ids_of(fit("gpt-oss"), "Hi") != before
    assert ids_of(fit("gpt-oss", chat={"today": "2026-07-26"}), "Hi") == before


def test_a_study_takes_the_options_and_keeps_its_date(monkeypatch, tmp_path, prompts):
    tiny.save_folder(folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES["gpt-oss"])
    chats = [[{"role": "user", "content": text}, REPLY] for text in [*prompts[:12], prompts[0]]]
    (file := tmp_path / "chats.json").write_text(json.dumps(chats))
    skipped = ",".join(cli.EXPERIMENTS.keys() - {"energy"})
    command = ["study", str(folder), "--prompts", str(file), "-o", str(tmp_path / "study")]
    command += ["--chat", '{"reasoning_effort": "low"}', "--system", "Hush.", "--drop-last-reply"]
    on_day(monkeypatch, 2026, 7, 26)
    assert cli.main([*command, "--skip", skipped]) == 0
    (energy := next(tmp_path.rglob("runs/*/*/energy.pdsf"))).unlink()
    on_day(monkeypatch, 2026, 7, 27)
    assert cli.main([*command, "--skip", skipped]) == 0
    source = pdsf.Result.load(energy).provenance
    assert source["chat_options"] == {"reasoning_effort": "low", "today": "2026-07-26"}
    assert (source["system"], source["fitted_prompts"]) == ("Hush.", 12)
    page = (energy.parent / "report.html").read_text(encoding="utf-8")
    assert "Hush." in page and "reasoning_effort" in page and "1 of 13 prompts repeat" in page
    assert pdsf.Lens.load(energy.parent / "lens.pdsf").residuals.prompts[0] == f"user: {prompts[0]}"


def test_a_lens_saved_when_replies_were_closed_still_knows_its_model(talker, prompts, tmp_path):
    talker.tokenizer.chat_template = TEMPLATES["qwen3"]
    chats = [[{"role": "user", "content": text}, REPLY] for text in prompts[:6]]
    closed = talker.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    content = storage.load(pdsf.fit(talker, closed).save(tmp_path / "lens"), ["Lens"])[1]
    content["residuals"]["prompts"] = pdsf.PromptSet.from_messages(chats).to_dict()
    del content["residuals"]["source"]["chat_options"], content["residuals"]["source"]["system"]
    path = storage.save(tmp_path / "old", "Lens", content)
    with pytest.warns(pdsf.LensWarning, match="now gives them other tokens"):
        assert pdsf.Lens.load(path, talker).model is talker
    other = tiny.bridge()
    other.tokenizer.chat_template = TEMPLATES["gemma"]
    with pytest.raises(pdsf.Refusal, match="activations differ"):
        pdsf.Lens.load(path, other)


def test_a_fit_says_when_most_prompts_predict_one_token(talker, prompts, tmp_path):
    talker.tokenizer.chat_template = None
    newline = talker.tokenizer.encode("\n", add_special_tokens=False)[0]
    with warnings.catch_warnings(action="error", category=pdsf.LensWarning):
        pdsf.fit(talker, prompts)
    favour = 1e3 * (torch.arange(tiny.VOCAB, device=tiny.DEVICE) == newline)
    with (
        talker.hooks([("unembed.hook_out", lambda logits, hook: logits + favour)]),
        pytest.warns(pdsf.LensWarning, match=r"100% of the prompts predict '\\n'.*Answer:"),
    ):
        lens = pdsf.fit(talker, prompts)
    loaded = pdsf.Lens.load(lens.save(tmp_path / "lens"))
    assert loaded.provenance["commonest_anchors"] == {"\n": 1.0}
    assert "commonest anchors are" in loaded._repr_html_()
