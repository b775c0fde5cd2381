"""Tokens as text, under a byte-level tokenizer and one in the style of SentencePiece."""

import re
import string

import browsers
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import pdsf_lens as pdsf
from pdsf_lens.models.handle import wrap
from pdsf_lens.models.token_text import decode_text, spell, token_labels
from pdsf_lens.outcomes import degenerate

JAPANESE = "The 首都 is"
PIECES = [f"{character} ({k}/3)" for character in "首都" for k in (1, 2, 3)]


def sentencepiece():
    """As in Llama 2: ▁ stands for a space, and unknown characters fall back on their bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", letter) for letter in string.ascii_letters]
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    vocabulary = {name: id for id, name in enumerate([*names, *map("".join, merges)])}
    made = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    specials = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=made, **specials)
    tokenizer.init_kwargs |= {"name_or_path": "tiny", "add_bos_token": True}
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def spelling(request, lens, prompts):
    """A lens under each kind of tokenizer."""
    if request.param == "byte-level":
        return lens
    tokenizer = sentencepiece()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "tokenizer", lambda chat: tokenizer)
        model = tiny.bridge(vocab_size=len(tokenizer), max_position_embeddings=1024)
    return pdsf.fit(model, prompts[:24], layers=2)


@pytest.fixture(scope="module")
def wrapped(spelling):
    return wrap(spelling.model)


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd▁")))
def test_a_continuation_is_spelt_exactly_with_its_leading_space(wrapped, text):
    opening = ids_of(wrapped, "It")
    assert decode_text(wrapped, ids_of(wrapped, f"It x{text}")[len(opening) :]) == f" x{text}"


def test_a_cut_character_shows_its_bytes_and_spoils_no_other(wrapped):
    ids = ids_of(wrapped, "a\n首都")
    assert decode_text(wrapped, ids[:-1]).endswith("a\n首⟨E9 83⟩")
    assert decode_text(wrapped, ids[-1:]) == "⟨BD⟩"
    text, spans = spell(wrapped, ids)
    assert [text[start:end] for start, end in spans[-7:]] == [*"\n首首首都都都"]


def test_no_token_of_the_vocabulary_shows_the_replacement_character(wrapped):
    labels = [decode_text(wrapped, [token]) for token in range(len(wrapped.tokenizer))]
    assert "\ufffd" not in "".join(labels)
    assert {f"⟨{byte:02X}⟩" for byte in range(128, 256)} <= set(labels)


def test_a_token_that_holds_parts_of_two_characters_is_labelled_by_both():
    model = wrap(tiny.bridge())
    names = model.tokenizer.tokenize("首都")
    pieces = ["".join(names[:2]), "".join(names[2:4]), "".join(names[4:])]
    model.tokenizer.add_tokens(pieces)
    ids = model.tokenizer.convert_tokens_to_ids(pieces)
    assert token_labels(model, ids) == ["首 (1/3)", "首都 (2/3)", "都 (3/3)"]


def test_traces_and_rows_label_each_piece_by_its_character(spelling, prompts):
    traced = spelling.trace(JAPANESE).frame.drop_duplicates("position")["token"]
    rows = spelling.on([JAPANESE, *prompts[:2]], positions="all").residuals.rows
    for labels in (traced, rows.loc[rows["prompt"] == 0, "token"]):
        assert [label for label in labels if "/" in label] == PIECES
        assert "".join(labels).endswith("(3/3) is")


def test_a_trace_and_a_readout_print_their_prompt_even_after_saving(spelling, tmp_path):
    for result in (spelling.trace(JAPANESE), spelling.readout(JAPANESE, layer=2, top=50)):
        result = pdsf.Result.load(result.save(tmp_path / "result.pdsf"))
        assert result.plot().layout.title.subtitle.text == JAPANESE
        assert JAPANESE in result._repr_html_()
        assert "⟨" in result.frame.to_csv() and "\ufffd" not in result.frame.to_csv()


def test_a_generated_text_continues_its_prompt(spelling, prompts):
    run, tokenizer = (
        spelling.generate(prompts, {}, layer=2, max_new_tokens=1),
        spelling.model.tokenizer,
    )
    texts = run.texts["baseline"]
    for prompt, new, text in zip(prompts, run.tokens["baseline"], texts, strict=True):
        whole = tokenizer.decode(torch.tensor(ids_of(spelling.model, prompt) + new))
        assert "⟨" in text or not text or whole == prompt + text
    assert any(text.startswith(" ") for text in texts)
    assert "⟨" in run.browse() and "\ufffd" not in run.browse()


def test_outcomes_read_stray_bytes_as_unreadable():
    assert list(degenerate(["a⟨E9⟩⟨80⟩ b⟨C3⟩⟨E9 A6⟩ c", "天亮⟨E9 A6⟩"])) == [True, False]


@pytest.mark.real
@pytest.mark.parametrize("browser", browsers.DRIVERS)
def test_in_a_browser_labels_show_characters_bytes_and_the_prompt(browser, lens, tmp_path):
    trace, readout = lens.trace(JAPANESE), lens.readout(JAPANESE, layer=2)
    page = trace.plot().to_html(full_html=False) + readout._repr_html_()
    page += readout.plot().to_html(full_html=False, include_plotlyjs=False)
    (path := tmp_path / "labels.html").write_text(f"<meta charset=utf-8>{page}", encoding="utf-8")
    with browsers.opened(browser) as tab:
        tab.driver.get(path.as_uri())
        tab.see(".textpoint", "⟨")
        assert [label for label in tab.texts(".xaxislayer-above text") if "/" in label] == PIECES
        assert tab.texts(".gtitle-subtitle") == [JAPANESE] * 2
        shown = "".join(tab.texts("svg text, .pdsf-table"))
    assert re.search(r"⟨[0-9A-F]{2}⟩", shown) and "\ufffd" not in shown
