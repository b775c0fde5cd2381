"""Reading prompts from files and DataFrames."""

import csv
import datetime
import io
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from pdsf_lens.prompts import MAX_FILE_BYTES, MAX_PROMPTS, PromptSet

TEXTS = ("Hello, world", "007", "NA", "  leading", 'She said "hi"; then\nleft', "Café 東京 ")
GROUPS = ("a", "a", "NA", "NA", "01", "01")
LEVELS = (0, 1, 0, 1, 0, 1)
CLEAN = PromptSet(TEXTS, GROUPS, {"formal": LEVELS}, "mine")
HEADER = ["prompt", "group", "formal"]
BODY = [list(row) for row in zip(TEXTS, GROUPS, LEVELS, strict=True)]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in BODY]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]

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
        ("csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("txt", "hello".encode("utf-16-le"), "Save it again as UTF-8"),
        ("txt", "prompt\tgroup\na\tx\n", "looks like a header"),
        ("json", '["a",\n]', "not valid JSON"),
        ("json", '"a"\n"b"', "name the file .jsonl"),
        ("json", '["a", 7]', "item 2 is 7, not text"),
        ("json", '[{"prompt": "a", "prompt": "b"}]', "more than once"),
        ("json", '{"train": ["a"], "test": ["b"]}', "unclear which of the keys"),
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
