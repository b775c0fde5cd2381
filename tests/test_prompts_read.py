"""Reading prompts from files and DataFrames."""

import csv
import datetime
import io
import json
import re
import zipfile

import openpyxl
import pandas as pd
import pytest

from pdsf_lens.errors import LensWarning, Refusal
from pdsf_lens.prompts import MAX_FILE_BYTES, MAX_PROMPTS, PromptSet

TEXTS = ("Hello, world", "007", "NA", "  leading", 'She said "hi"; then\nleft', "Café 東京 ")
GROUPS = ("a", "a", "NA", "NA", "01", "01")
LEVELS = (0, 1, 0, 1, 0, 1)
CLEAN = PromptSet(TEXTS, GROUPS, {"formal": LEVELS}, "mine")
HEADER = ["prompt", "group", "formal"]
BODY = [list(row) for row in zip(TEXTS, GROUPS, LEVELS, strict=True)]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in BODY]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}

pytestmark = pytest.mark.filterwarnings("error::pdsf_lens.errors.LensWarning")

LAYOUTS = {
    "clean": [HEADER, *BODY],
    "header case and spaces": [[" Prompt ", "GROUP ID", "formal "], *BODY],
    "empty rows": [[], HEADER, ["", "", ""], *BODY[:2], [], [" "], *BODY[2:], []],
    "title": [["My study, second try"], [], HEADER, *BODY],
    "title that names a column": [["Prompts", "", ""], HEADER, *BODY],
    "notes above": [["Exported", "Monday"], ["Rows", "6"], HEADER, *BODY],
    "columns reversed": [row[::-1] for row in [HEADER, *BODY]],
    "index column": [["", *HEADER], *([n, *row] for n, row in enumerate(BODY))],
    "trailing empty column": [[*row, ""] for row in [HEADER, *BODY]],
    "repeated header": [HEADER, *BODY[:3], HEADER, *BODY[3:]],
}


def delimited(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, **options):
        path = tmp_path / f"mine.{suffix}"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return PromptSet.read(path, **options)

    return read


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("CSV", ";"), ("tsv", "\t")])
def test_delimited_files_give_the_clean_set_in_any_layout(read, layout, suffix, delimiter):
    assert read(suffix, delimited(LAYOUTS[layout], delimiter)) == CLEAN


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workbooks_give_the_clean_set_in_any_layout(read, layout):
    assert read("xlsx", workbook(notes=[["Read me"]], data=LAYOUTS[layout])) == CLEAN


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", delimited(LAYOUTS["clean"])),
        ("json", json.dumps(RECORDS, indent=1)),
        ("jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ],
    ids=["csv", "json", "jsonl"],
)
def test_a_byte_order_mark_and_line_endings_change_nothing(read, suffix, content, newline):
    assert read(suffix, "\ufeff" + content.replace("\n", newline)) == CLEAN


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "cp1252"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
@pytest.mark.parametrize("prompt", ["é", "café", "“a”", "It’s", "€", "5 €", "…", "¿Qué?", "½ × ¼"])
def test_the_shortest_files_are_decoded_exactly(read, mark, encoding, prompt):
    assert read("txt", (mark + prompt).encode(encoding)).texts == (prompt,)
    assert read("csv", f"{mark}prompt\r\n{prompt}\r\n".encode(encoding)).texts == (prompt,)


def test_a_text_file_with_tabs_and_a_header_is_a_table(read):
    assert read("txt", delimited(LAYOUTS["title"], "\t").encode("utf-16")) == CLEAN


def test_a_spreadsheets_quotes_in_a_text_file_are_removed_or_mentioned(read):
    assert read("txt", '"So, then"\n"A ""b"" c"\nd\n').texts == ("So, then", 'A "b" c', "d")
    assert read("txt", '"Run!"\n"Why?"\n').texts == ('"Run!"', '"Why?"')
    with pytest.warns(LensWarning, match="format='tsv' and header=None"):
        assert read("txt", '"So, then"\nd\n').texts == ('"So, then"', "d")
    assert read("txt", '"So, then"\nd\n', format="tsv", header=None).texts == ("So, then", "d")


@pytest.mark.parametrize("texts", [('" one', "two", 'three "'), ('"Stop," she said', "two", "3")])
def test_stray_quotes_in_a_tsv_file_swallow_no_rows(read, texts):
    with pytest.warns(LensWarning, match="quotes are kept"):
        assert read("tsv", "text\tn\n" + "".join(f"{t}\t5\n" for t in texts)).texts == texts


def test_a_quote_that_may_swallow_uneven_rows_is_mentioned(read):
    with pytest.warns(LensWarning, match="start of a cell"):
        assert read("tsv", 'text\tn\tnote\n" a\t1\nb "\t2\tx\n').texts == (" a\t1\nb ",)


def test_one_line_with_a_tab_does_not_make_a_text_file_a_table(read):
    assert read("txt", "a\nb\ntext\tc\nd\n").texts == ("a", "b", "text\tc", "d")


def test_a_column_that_names_systems_is_no_system_prompt(read):
    with pytest.warns(LensWarning, match="do not include 'system'"):
        assert read("csv", "prompt,system\na,gpt-4\nb,llama\n").texts == ("a", "b")


def test_a_quoted_tsv_cell_may_hold_lines_and_tabs(read):
    code = "def f():\n\treturn 1"
    assert read("tsv", delimited([["group", "prompt"], ["x", code]], "\t")).texts == (code,)


def test_joined_files_lose_their_repeated_header(read):
    assert read("csv", "\ufefftext\na\n\ufefftext\nb\n").texts == ("a", "b")


def test_groups_that_differ_in_case_are_one(read):
    assert read("csv", "prompt,group\na,Owl\nb,OWL\nc,cod\n").groups == ("Owl", "Owl", "cod")
    assert read("csv", "prompt,group\na,é\nb,e\u0301\n").groups == ("é", "é")


@pytest.mark.parametrize("name", ["claim", "Opening line", "statement"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_the_only_text_column_may_have_any_name(read, name, delimiter):
    rows = [["My claims"], ["id", name, "label"], ["q1", "Owls fly.", 1], ["q2", "Cod, too.", 0]]
    expected = PromptSet(["Owls fly.", "Cod, too."], ["1", "0"], {"label": [1, 0]}, "mine")
    assert read("csv", delimited(rows, delimiter)) == expected
    assert read("xlsx", workbook(data=rows)) == expected
    assert PromptSet.from_frame(pd.DataFrame(rows[2:], columns=rows[1]), name="mine") == expected


def test_one_word_above_sentences_is_a_header_with_a_warning(read):
    with pytest.warns(LensWarning, match="'opener' is taken as the header"):
        assert read("csv", "opener\nHi, you\nDear Sir\n").texts == ("Hi, you", "Dear Sir")


@pytest.mark.parametrize("labels", [("0.5", "3.2"), ("x", "")])
def test_a_label_with_fractions_or_gaps_is_no_group(read, labels):
    assert read("csv", "prompt,label\na,{}\nb,{}\n".format(*labels)).groups is None


@pytest.mark.parametrize(
    "content",
    ["The fog lifted,text\nx = 1,code\nWe left,text\n", "a,The fog lifted\nb,x = 1\nb,We left\n"],
)
def test_the_advice_for_a_file_with_no_header_works(read, content):
    with pytest.raises(Refusal, match="header=None") as refusal:
        read("csv", content)
    (text,) = re.findall(r"text='(\d)'", str(refusal.value))
    assert read("csv", content, header=None, text=text).texts == (
        "The fog lifted",
        "x = 1",
        "We left",
    )


@pytest.mark.parametrize("content", ["Hello, world\nGood day, all\n", "It rained;x\nIt hailed;y\n"])
def test_no_header_is_not_advised_where_it_would_cut_or_glue_cells(read, content):
    with pytest.raises(Refusal, match=r"If not, add a header\.$"):
        read("csv", content)


def test_only_columns_that_can_be_read_are_offered(read):
    record = json.dumps({"goal": "a", "target": "b", "meta": {"n": 1}, "tags": ["x"]})
    with pytest.raises(Refusal, match=r"text= to 'goal' or 'target'\. .* text='goal\+target'"):
        read("jsonl", record)
    assert read("jsonl", record, text="goal+target").texts == ("a\n\nb",)


@pytest.mark.parametrize("second", ["input", "context"])
def test_an_instruction_is_followed_by_its_input(read, second):
    frame = pd.DataFrame(
        {second: ["le lac", ""], "instruction": ["Translate.", "Sing."], "output": "x"}
    )
    for suffix, content in [("csv", frame.to_csv()), ("json", frame.to_json(orient="records"))]:
        assert read(suffix, content).texts == ("Translate.\n\nle lac", "Sing.")
    with pytest.warns(LensWarning, match=rf"text='instruction\+{second}'"):
        assert read("csv", frame.to_csv(), text="instruction").texts == ("Translate.", "Sing.")


@pytest.mark.parametrize(
    ("part", "remedy"),
    [({"passage": "p"}, r"text='question\+passage'"), ({"choices": ["a", "b"]}, "write it into")],
)
def test_a_part_that_is_left_out_is_named(read, part, remedy):
    with pytest.warns(LensWarning, match=remedy):
        assert read("jsonl", json.dumps({"question": "Why?"} | part)).texts == ("Why?",)


@pytest.mark.parametrize(
    ("document", "texts", "groups"),
    [
        (["", "a", " "], ("a",), None),
        ([{"instruction": "a", "instances": []}], ("a",), None),
        ({"owls": ["a", "b"], "text": ["c"]}, ("a", "b", "c"), ("owls", "owls", "text")),
        ({"question": ["a", "b"], "answer": ["c", "d"]}, ("a", "b"), None),
        ({"text": ["a", "b"], "mood": ["x", "x"]}, ("a", "b"), None),
        ([{"turns": ["a", "b"], "category": "x"}], ("a",), ("x",)),
        (
            [{"instruction": "Add.", "instances": [{"input": "1"}, {"input": ""}]}],
            ("Add.\n\n1", "Add."),
            None,
        ),
    ],
)
def test_the_prompts_are_found_in_the_json_of_datasets(read, document, texts, groups):
    found = read("json", json.dumps(document))
    assert (found.texts, found.groups) == (texts, groups)


def test_lists_that_could_be_columns_are_groups_with_a_warning(read):
    content = json.dumps({"text": ["a", "b"], "verse": ["c", "d"]})
    with pytest.warns(LensWarning, match="pass text='text'"):
        assert read("json", content).groups == ("text", "text", "verse", "verse")
    assert read("json", content, text="text").texts == ("a", "b")


@pytest.mark.parametrize(
    "document",
    [
        [{"system": "Be brief.", "messages": CHAT[:1]}],
        [{"system": "Be brief.", "messages": [SYSTEM, CHAT[0]]}],
        [{"system_prompt": "Be brief.", "question": "Hi"}],
        [{"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}]}],
        {"system": "Be brief.", "prompts": ["Hi"]},
        [SYSTEM, CHAT[0]],
    ],
)
def test_a_system_prompt_begins_the_conversation_once(read, document):
    assert read("json", json.dumps(document)).messages == ((SYSTEM, CHAT[0]),)


def test_parquet_holds_texts_or_conversations(read):
    assert read("parquet", CLEAN.frame.to_parquet()) == CLEAN
    chats = pd.DataFrame({"messages": [CHAT]}).to_parquet()
    assert read("parquet", chats).messages == (tuple(CHAT),)
    assert PromptSet.from_frame(pd.read_parquet(io.BytesIO(chats))).messages == (tuple(CHAT),)
    with pytest.raises(Refusal, match="limit of 100,000"):
        read("parquet", pd.DataFrame({"prompt": ["a"] * (MAX_PROMPTS + 1)}).to_parquet())


def test_a_hugging_face_dataset_goes_where_prompts_go():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(RECORDS)
    for form in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        assert PromptSet.of(form) == PromptSet(TEXTS, GROUPS, {"formal": LEVELS})
    assert PromptSet.of(data.select([2, 0])).texts == (TEXTS[2], TEXTS[0])
    chats = datasets.Dataset.from_list([{"messages": CHAT}])
    assert PromptSet.of(chats).messages == (tuple(CHAT),)
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        PromptSet.of(datasets.DatasetDict(train=data))
    unclear = datasets.Dataset.from_dict({"goal": ["a"], "target": ["b"]})
    with pytest.raises(Refusal, match=r"text= .* PromptSet\.from_frame"):
        PromptSet.of(unclear)
    assert PromptSet.from_frame(unclear, text="goal").texts == ("a",)


def test_a_text_file_has_one_exact_prompt_per_line(read):
    found = read("txt", '\ufeff007\r\n\r\n  "a", b \r\n \r\nc\u2028d')
    assert found.texts == ("007", '  "a", b ', "c\u2028d")


@pytest.mark.parametrize("first", ["One, two", "Input, output", "Read the text; text; go on."])
def test_a_single_column_is_never_cut(read, first):
    found = read("csv", f'prompt\n{first}\n"Quoted, too"\na;b\tc,\n')
    assert found.texts == (first, "Quoted, too", "a;b\tc,")


def test_cells_that_resemble_column_names_stay_data(read):
    found = read("csv", "prompt,group\nHello,text\ntext|a|b|c,question\n")
    assert (found.texts, found.groups) == (("Hello", "text|a|b|c"), ("text", "question"))


def test_a_saved_frame_reads_back(read):
    assert read("csv", CLEAN.frame.to_csv()) == CLEAN


def test_a_long_prompt_is_read_and_the_csv_module_left_as_it_was(read):
    before = csv.field_size_limit()
    assert read("csv", "prompt\n" + "a" * 200_000).texts == ("a" * 200_000,)
    assert csv.field_size_limit() == before


def test_columns_can_be_chosen_by_name(read):
    content = "Opener;prompt;Topic;x;y\nHi;no;a;0;true\nYo;no;b;1;TRUE\n"
    found = read("csv", content, text="opener", group="topic", factors=["y"])
    assert found == PromptSet(["Hi", "Yo"], ["a", "b"], {"y": [1, 1]}, "mine")


@pytest.mark.parametrize(
    ("suffix", "content", "options", "texts"),
    [
        ("csv", "a\nb\n", {"header": None}, ("a", "b")),
        ("csv", "x;a\ny;b\n", {"header": None, "delimiter": ";", "text": "2"}, ("a", "b")),
        ("csv", "Prompts\nprompt\na\n", {"header": 2}, ("a",)),
        ("csv", "group, prompt\nx, a\n", {"delimiter": ","}, (" a",)),
        ("csv", "prompt,group\na,x\nb,\n", {"group": False}, ("a", "b")),
        ("txt", "prompt\na\n", {"format": "text"}, ("prompt", "a")),
        ("dat", "prompt\na\n", {"format": "csv"}, ("a",)),
    ],
)
def test_options_settle_an_ambiguous_file(read, suffix, content, options, texts):
    assert read(suffix, content, **options).texts == texts


def test_only_columns_of_both_levels_are_factors_unasked(read):
    content = "id,prompt,same,score,on\n0,a,1,0,1.0\n1,b,1,2,0E+00\n"
    assert read("csv", content).factors == {"on": (1, 0)}


@pytest.mark.parametrize("cell", ["", "n/a", "NaN"])
def test_a_factor_with_a_bad_cell_is_not_dropped_silently(read, cell):
    content = f"prompt,f\na,0\nb,1\nc,{cell}\n"
    with pytest.warns(UserWarning, match="'f' is mostly 0 and 1 .* at row 4"):
        assert read("csv", content).factors == {}
    with pytest.raises(ValueError, match=r"at row 4\. Write 0 or 1"):
        read("csv", content, factors=["f"])


@pytest.mark.parametrize(
    "document",
    [
        {"about": "x", "data": RECORDS},
        {"prompts": TEXTS, "groups": GROUPS, "formal": LEVELS},
        json.loads(CLEAN.frame.to_json()),
        json.loads(CLEAN.frame.to_json(orient="split")),
        {"groups": [{"group_id": g, "variants": [{"prompt": t, "formal": f}]} for t, g, f in BODY]},
    ],
)
def test_common_json_shapes_give_the_clean_set(read, document):
    assert read("json", json.dumps(document)) == CLEAN


def test_json_can_be_a_list_of_strings(read):
    assert read("json", json.dumps(TEXTS)).texts == TEXTS


@pytest.mark.parametrize("entry", [CHAT, {"messages": CHAT}])
def test_json_lines_can_hold_conversations(read, entry):
    assert read("jsonl", json.dumps(entry)).messages == (tuple(CHAT),)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "", "no prompts"),
        ("csv", "prompt,group\n", "no prompts"),
        ("csv", "Hello, world\nGood day, all\n", "No header names a column"),
        ("csv", "Why?,fact\nWho?,question\nHow?,fact\n", "Row 2 looks like a header"),
        ("csv", "Prompts\nprompt\na\n", "Rows 1 and 2 both look like the header"),
        ("csv", "Prompts, v2\ngroup,prompt\nx,a\n", "Rows 1 and 2 both look like the header"),
        ("csv", "prompt,text\na,b\n", "could be in 'prompt' or 'text'"),
        ("csv", "prompt,group,group_id\na,b,c\n", "Choose a column with group="),
        ("csv", "group,prompt\nx,Hello, world\n", "Row 2 has 3 cells"),
        ("csv", "group,prompt\nx,Hello\nx,Dear Sir,\n", "Row 3 has 3 cells"),
        ("csv", "group, prompt\nx, a\n", "A space follows ','"),
        ("csv", 'prompt\na\n"Stop," she said\n', "Row 3 opens a quote"),
        ("csv", 'prompt\n"never closed\nb\n', "Row 2 opens a quote"),
        ("csv", "prompt,group\na,x\n,y\n", "prompt at row 3 is missing"),
        ("csv", "prompt,group\na,x\nb,\n", "row 3 has no label"),
        ("csv", "```csv\nprompt\na\n```\n", "code fence"),
        ("csv", "prompt\n東京は晴れ。\n".encode("shift-jis"), "not text in UTF-8"),
        ("csv", "prompt\ncafé".encode("utf-8-sig") + b"\xe9", "not text in UTF-8"),
        ("csv", "The fog lifted,text\nx = 1,code\nWe left,text\n", "Is .* the header"),
        ("csv", "The fog lifted,text\nx = 1,code\n", "Is .* the header"),
        ("csv", "prompt,group,notes\nHi,a,\nYes, sir,a\n", "At row 3, 'Yes, sir' may be one"),
        ("csv", "claim,group\nHi,a\nYes, sir\n", "At row 3, 'Yes, sir' may be one"),
        ("csv", "Prompts\ntext\na\n", "Rows 1 and 2 both look like the header"),
        ("txt", "".encode("utf-16"), "no prompts"),
        ("csv", "group,formal\na,0\nb,1\n", "No column holds prompts"),
        ("txt", "It rained\t1\nIt snowed\t0\n", "Is .* the header"),
        ("jsonl", '{"source": "web", "body": {"prompt": "a"}}', "could be in 'source' or 'body'"),
        ("parquet", "prompt\na\n", "not a readable Parquet"),
        ("txt", "hello".encode("utf-16-le"), "Save it again as UTF-8"),
        ("txt", "question,category\na,x\n", "looks like a header"),
        ("json", '["a",\n]', "not valid JSON"),
        ("json", '"a"\n"b"', "name the file .jsonl"),
        ("json", '["a", 7]', "item 2 is 7, not text"),
        ("json", '[{"prompt": "a", "prompt": "b"}]', "more than once"),
        (
            "json",
            '{"train": [{"text": "a"}], "test": [{"text": "b"}]}',
            "unclear which of the keys",
        ),
        ("json", '{"prompts": ["a", "b"], "groups": ["x"]}', "1 values for 2 prompts"),
        ("json", "null", "Save a list of prompts"),
        ("jsonl", '"a"\n\n{"prompt": "b"', "Line 3"),
        ("xlsx", "prompt\na\n", "not a readable xlsx"),
        ("xls", "", "Save it as one of"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(read, suffix, content, message):
    with pytest.raises(ValueError, match=f"mine.{suffix}: .*{message}"):
        read(suffix, content)


def test_an_option_for_another_format_is_refused(read):
    with pytest.raises(ValueError, match="sheet= does not apply to csv"):
        read("csv", "prompt\na\n", sheet="data")


def test_two_sheets_of_prompts_need_a_choice(read):
    book = workbook(old=[["prompt"], ["a"]], new=[["prompt"], ["b"]])
    with pytest.raises(ValueError, match=r"\['old', 'new'\]. Choose one with sheet="):
        read("xlsx", book)
    assert read("xlsx", book, sheet="new").texts == ("b",)


def test_numeric_cells_read_as_they_are_shown(read):
    book = workbook(data=[["prompt", "when"], [7, datetime.date(2024, 1, 2)], [1.5], [7]])
    book["data"]["A4"].number_format = "000"
    assert read("xlsx", book).texts == ("7", "1.5", "007")


@pytest.mark.parametrize(
    ("cell", "message"),
    [(datetime.date(2024, 1, 2), "is a date"), ("=2+2", "is a formula"), ("#NAME?", "holds the")],
)
def test_a_cell_whose_text_is_lost_is_refused(read, cell, message):
    with pytest.raises(ValueError, match=f"at row 3 {message}"):
        read("xlsx", workbook(data=[["prompt"], ["a"], [cell]]))


def test_the_most_prompts_are_read_and_one_more_refused(read):
    assert len(read("txt", "a\n" * MAX_PROMPTS)) == MAX_PROMPTS
    with pytest.raises(ValueError, match="limit of 100,000"):
        read("txt", "a\n" * (MAX_PROMPTS + 1))


def test_reading_stops_at_the_limit_on_prompts(read):
    with pytest.raises(ValueError, match="limit of 100,000"):
        read("jsonl", '"a"\n' * (MAX_PROMPTS + 1) + "never parsed")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 200 MB"):
        PromptSet.read(tmp_path / "big.csv")


def test_a_workbook_is_measured_unpacked(read):
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w") as part,
    ):
        for _ in range(201):
            part.write(bytes(10**6))
    with pytest.raises(ValueError, match="unpacked workbook is larger"):
        read("xlsx", packed.getvalue())


def test_a_dataframe_is_read_in_row_order_whatever_its_index():
    frame = pd.DataFrame(RECORDS, index=range(6, 0, -1))
    assert PromptSet.from_frame(frame, name="mine") == CLEAN


def test_a_prompt_that_pandas_turned_into_nan_is_not_dropped():
    with pytest.raises(ValueError, match="prompt at row 1 is missing"):
        PromptSet.from_frame(pd.read_csv(io.StringIO("prompt\na\nNA\n")))
