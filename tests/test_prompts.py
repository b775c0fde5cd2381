"""PromptSet itself, and the bundled sets."""

import dataclasses
import itertools
import json
import re
from collections import Counter
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pdsf_lens import prompts
from pdsf_lens.prompts import PromptSet

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "reference" / "prompts"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="needs Guda's prompt files")

ABC = PromptSet(["a", " b", "c"], ["x", "y", "x"], {"f": [0, 1, 1]}, "abc")
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
BYE = [{"role": "user", "content": "Bye"}]
CHAT = PromptSet.from_messages([HELLO, BYE], ["in", "out"], factors={"f": [1, 0]}, name="chat")


@pytest.mark.parametrize("container", [list, tuple, iter, np.array, pd.Series])
def test_any_sequence_of_strings_becomes_plain_strings(container):
    texts = PromptSet.of(container(["a", " b"])).texts
    assert texts == ("a", " b")
    assert {type(text) for text in texts} == {str}


def test_a_string_is_one_prompt_and_a_set_is_itself():
    assert PromptSet.of("abc").texts == ("abc",)
    assert PromptSet.of(ABC) is ABC


def test_the_name_of_a_file_is_not_taken_as_a_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.csv").write_text("prompt\na\n")
    with pytest.raises(ValueError, match=r"PromptSet.read\('mine.csv'\)"):
        PromptSet.of("mine.csv")
    assert PromptSet.of(["mine.csv"]).texts == ("mine.csv",)
    for text in ("other.csv", ".", "a" * 5000, "a\0", "~\0", "~nobody knows"):
        assert PromptSet.of(text).texts == (text,)


def test_a_set_behaves_as_a_sequence_of_texts():
    assert (len(ABC), list(ABC), ABC[1], ABC[np.int64(-1)]) == (3, ["a", " b", "c"], " b", "c")
    with pytest.raises(IndexError, match=r"no prompt 3\. Use 0 to 2"):
        ABC[3]


@pytest.mark.parametrize(
    "key", [slice(None, None, 2), [0, -1], np.array([0, 2]), ABC.frame["group"] == "x"]
)
def test_a_selection_keeps_groups_factors_and_name(key):
    assert ABC[key] == PromptSet(["a", "c"], ["x", "x"], {"f": [0, 1]}, "abc")


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(IndexError, match="2 values for 3 prompts"):
        ABC[[True, False]]


def test_a_set_is_frozen_hashable_and_compared_by_value():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ABC.texts = ()
    assert len({ABC, ABC[:]}) == 1
    assert PromptSet(ABC.texts, ABC.groups, {"f": [1, 1, 1]}, "abc") != ABC


def test_the_frame_has_a_row_per_prompt():
    assert ABC.frame.to_dict("list") == {
        "text": ["a", " b", "c"],
        "group": ["x", "y", "x"],
        "f": [0, 1, 1],
    }
    assert PromptSet.from_frame(ABC.frame, name="abc") == ABC


def test_the_display_is_short_and_escaped():
    tagged = PromptSet(["<i>"] * 25, ["<i>"] * 25, {"<i>": [0] * 25}, "<i>")
    page = tagged._repr_html_()
    assert "<i>" not in page
    assert page.count("&lt;i&gt;") == 23
    assert "15 more" in page
    assert repr(ABC) == "PromptSet('abc', 3 prompts, 2 groups, factors: f)"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([],), ValueError, "no prompts"),
        ((["a", " \n"],), ValueError, "Prompt 1 is empty"),
        ((["a", 7],), TypeError, "Prompt 1 is int"),
        ((None,), TypeError, "list of strings, not NoneType"),
        (({"a", "b"},), TypeError, "not set"),
        ((ABC.frame,), TypeError, "from_frame"),
        (([HELLO],), TypeError, "from_messages"),
        ((["a", "b"], ["x"]), ValueError, "groups is 1, but there are 2 prompts"),
        ((["a", "b"], "xy"), TypeError, "one value per prompt"),
        ((["a", "b"], ["x", None]), ValueError, "Prompt 1 has no group"),
        ((["a", "b"], [float("nan"), "x"]), ValueError, "Prompt 0 has no group"),
        ((["a", "b"], None, {"f": [0]}), ValueError, "factor 'f' is 1"),
        ((["a", "b"], None, {"f": [0, 2]}), ValueError, "'f' is 2 for prompt 1"),
        ((["a", "b"], None, {"text": [0, 1]}), ValueError, "cannot name a factor"),
        ((["a"] * 100_001,), ValueError, "limit of 100,000"),
        ((["a" * 1_000_001],), ValueError, "limit of 1,000,000"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        PromptSet(*arguments)


def test_conversations_keep_their_messages_through_slicing():
    assert CHAT.texts == ("system: Be brief.\nuser: Hi", "user: Bye")
    assert CHAT[::-1].messages == (tuple(BYE), tuple(HELLO))
    assert CHAT.messages[0][0] is not HELLO[0]
    assert ABC.messages is None


@pytest.mark.parametrize(
    ("conversations", "error", "message"),
    [
        (HELLO, TypeError, "wrap a single conversation"),
        ([BYE, []], ValueError, "Conversation 1 is empty"),
        ([[{"role": "user", "content": " "}]], ValueError, "Conversation 0 is empty"),
        ([[{"role": "user"}]], ValueError, "Message 0 of conversation 0"),
        ([[{"role": "user", "content": None}]], ValueError, "strings for values"),
        ([[{"role": "user", "content": [{"type": "image_url"}]}]], ValueError, "part that is not"),
        ([[{"role": "assistant", "content": "a", "tool_calls": [{}]}]], ValueError, "tool call"),
    ],
)
def test_bad_conversations_are_refused(conversations, error, message):
    with pytest.raises(error, match=message):
        PromptSet.from_messages(conversations)


def test_text_parts_are_joined_and_only_extra_strings_kept():
    parts = [{"type": "text", "text": "Good"}, {"type": "text", "text": "bye"}]
    given = {"role": "user", "content": parts, "name": "Al", "weight": 0, "tool_calls": None}
    (kept,) = PromptSet.from_messages([[given]]).messages
    assert kept == ({"role": "user", "content": "Goodbye", "name": "Al"},)


def test_the_last_reply_is_shown_and_can_be_dropped():
    reply = {"role": "assistant", "content": "Hello"}
    mixed = PromptSet.from_messages(
        [[*HELLO, reply], BYE], CHAT.groups, factors=CHAT.factors, name="chat"
    )
    assert "1 ending in the assistant's words" in repr(mixed)
    assert "without_last_reply" in mixed._repr_html_()
    assert mixed.without_last_reply() == CHAT
    assert "assistant" not in CHAT._repr_html_()
    longer = PromptSet.from_messages([[*HELLO, reply, *BYE, reply]])
    assert longer.without_last_reply().messages == ((*HELLO, reply, *BYE),)
    with pytest.raises(ValueError, match="only a reply"):
        PromptSet.from_messages([[reply]]).without_last_reply()
    with pytest.raises(ValueError, match="no reply to drop"):
        ABC.without_last_reply()


@pytest.mark.parametrize("original", [ABC, CHAT, PromptSet("a\r\n")])
def test_a_set_survives_json_exactly(original, tmp_path):
    saved = json.dumps(original.to_dict())
    assert PromptSet.from_dict(json.loads(saved)) == original
    (tmp_path / "saved.json").write_text(saved)
    assert PromptSet.read(tmp_path / "saved.json") == original


@pytest.mark.parametrize(
    ("name", "groups", "size"), [("factual", 14, 16), ("narrative", 12, 8), ("diverse", 21, 4)]
)
def test_bundled_sets_have_balanced_groups_of_distinct_prompts(name, groups, size):
    bundled = getattr(prompts, name)()
    assert list(Counter(bundled.groups).values()) == [size] * groups
    assert len(set(bundled)) == groups * size
    assert all(text == text.strip() for text in bundled)
    assert bundled.name == name


def test_every_factual_question_has_the_full_factorial():
    factual = prompts.factual()
    assert list(factual.factors) == ["paraphrase", "constraint", "clutter", "format"]
    levels = list(zip(*factual.factors.values(), strict=True))
    assert levels == list(itertools.product((0, 1), repeat=4)) * 14


@pytest.mark.parametrize(
    ("factor", "mark"),
    [
        ("paraphrase", "the product of"),
        ("constraint", "Stick to"),
        ("clutter", "Our quiz"),
        ("format", "A good reply"),
    ],
)
def test_each_factor_switches_the_part_that_it_names(factor, mark):
    first = prompts.factual()[:16]
    assert tuple(int(mark in text) for text in first) == first.factors[factor]


def test_the_diverse_set_spans_eight_regimes():
    data = json.loads((resources.files(prompts) / "data" / "diverse.json").read_bytes())
    assert list(Counter(g["regime"] for g in data["groups"]).values()) == [3] * 5 + [2] * 3


@needs_reference
@pytest.mark.parametrize(
    ("pattern", "count", "factors"), [("SpecA*", 224, "ABCD"), ("SpecB*", 96, ""), ("Div*", 84, "")]
)
def test_the_papers_files_open_as_they_are(pattern, count, factors):
    (path,) = REFERENCE.glob(pattern)
    data = json.loads(path.read_bytes())
    rows = data.get("prompts") or [g | v for g in data["groups"] for v in g["variants"]]
    read = PromptSet.read(path)
    assert len(read) == count
    assert read.texts == tuple(row["prompt"] for row in rows)
    assert read.groups == tuple(row["group_id"] for row in rows)
    assert read.factors == {name: tuple(row[name] for row in rows) for name in factors}


def five_word_runs(sets):
    sentences = [re.findall(r"\w+", text.lower()) for texts in sets for text in texts]
    return {tuple(words[i : i + 5]) for words in sentences for i in range(len(words) - 4)}


@needs_reference
def test_bundled_prompts_share_no_five_words_in_a_row_with_the_papers():
    ours = five_word_runs([prompts.factual(), prompts.narrative(), prompts.diverse()])
    theirs = five_word_runs(map(PromptSet.read, REFERENCE.glob("*.json")))
    assert len(theirs) > 1000
    assert ours & theirs == set()
