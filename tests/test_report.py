"""The report: its verdicts, its page, and the paper's settings."""

import base64
import json
import re
import zlib
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
import tiny
from browsing import chromium
from bs4 import BeautifulSoup

import pdsf_lens as pdsf
from pdsf_lens import cli
from pdsf_lens.claims import CLAIMS, replication
from pdsf_lens.claims.experiments import EXPERIMENTS
from pdsf_lens.claims.findings import Findings
from pdsf_lens.claims.glossary import CONTROLS, TERMS
from pdsf_lens.claims.lenses import ReportOptions, Task
from pdsf_lens.claims.running import Shelf, run_task
from pdsf_lens.report import page
from pdsf_lens.report.sections import SECTIONS
from pdsf_lens.report.strips import Strip

MARKUP = '</script><img src="x.png" onerror="document.title=1"><b id="mine">'
SMALL = ReportOptions(tokens=6, seeds=1, behaviour_prompts=28, depth_layers=2)


def run(model, prompts, settings=SMALL, name="tiny"):
    return run_task(name, Shelf(lambda: model), Task(prompts, settings), lambda line: None)


def only(*kept):
    return tuple(name for name in EXPERIMENTS if name not in kept)


def verdicts(findings):
    return {judgement.claim.name: judgement for judgement in findings.judgements()}


class Page(HTMLParser):
    """The tags of a page, its figures, and the text that a reader sees."""

    def __init__(self, content):
        super().__init__()
        self.tags, self.figures, self.text, self._open = [], [], "", None
        self.feed(content.decode())

    def handle_starttag(self, tag, attrs):
        self._open = tag
        self.tags.append((tag, dict(attrs)))
        if packed := dict(attrs).get("data-figure"):
            self.figures.append(json.loads(zlib.decompress(base64.b64decode(packed))))

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        if self._open not in ("script", "style"):
            self.text += data


@pytest.fixture(scope="module")
def findings(model):
    """Findings in which the prompts, their groups, their set and the model are named in HTML."""
    factual = pdsf.prompts.factual()[::2][:96]
    texts = [MARKUP, *pdsf.prompts.narrative()[: len(factual) - 1]]
    groups = [MARKUP + group for group in factual.groups]
    prompts = pdsf.PromptSet(texts, groups, {MARKUP: [0, 1] * 48}, MARKUP)
    found = run(model, prompts, name=MARKUP)
    for name in ("generation", "temporal"):
        found[name].frame.loc[0, "output"] = MARKUP
    return found


@pytest.fixture(scope="module")
def content(findings):
    return page.render([findings])


@pytest.fixture(scope="module")
def parsed(content):
    return Page(content)


def test_every_experiment_runs_and_every_claim_is_tested(findings):
    assert [name for name in EXPERIMENTS if isinstance(findings.found[name], str)] == []
    assert [name for name, j in verdicts(findings).items() if j.verdict == "not tested"] == []


def test_the_page_has_each_claim_with_its_control_and_rule_and_each_section(findings, parsed):
    for judgement in findings.judgements():
        for bracket in judgement.brackets:
            assert bracket.numbers in parsed.text
        assert judgement.claim.holds_if in parsed.text
    ids = {attrs["id"] for _, attrs in parsed.tags if "id" in attrs}
    assert ids >= {f"{section.key}-1" for section in SECTIONS}
    assert {attrs["href"][1:] for tag, attrs in parsed.tags if tag == "a"} <= ids
    assert len(parsed.figures) >= 25
    assert "Not shown" not in parsed.text


def test_the_page_opens_with_the_picture_the_anchors_and_a_tally(findings, parsed):
    first = parsed.text[: parsed.text.index("Effect and controls")]
    assert [trace["name"] for trace in parsed.figures[0]["data"][1:5]] == [*"PDSF"]
    token, count = findings["picture"].anchors.iloc[0]
    assert f"{token} ×{count}".replace("\n", "↵") in first
    for verdict, count in Counter(j.verdict for j in findings.judgements()).items():
        assert f"{count} of {len(CLAIMS)} {verdict}" in first


def test_every_control_and_term_is_explained(findings, parsed):
    names = {bracket.name for j in findings.judgements() for bracket in j.brackets[1:]}
    assert names <= CONTROLS.keys()
    assert {"shifted PCA", "F-topK", "X"} <= TERMS.keys()
    assert [line for line in (*CONTROLS.values(), *TERMS.values()) if line not in parsed.text] == []


def test_each_row_leads_to_its_own_numbers_and_the_papers_beside_their_like(findings, content):
    cards = BeautifulSoup(content, "html.parser")
    for judgement in findings.judgements():
        row = cards.find(id=f"{judgement.claim.key}-row-1")
        card = cards.find(id=row.a["href"][1:])
        assert [cell.text for cell in card.select("td:last-child")] == [
            bracket.numbers for bracket in judgement.brackets
        ]
    assert cards.find(id="claim-direction-over-length-1").parent["id"] == "direction-1"
    changed = findings["generation"].frame.query("condition == 'S'")["first_divergence"].dropna()
    here = cards.find(id="claim-s-acts-later-1").text.partition("same quantity here")[2]
    assert f" S {changed.mean():.2f}," in here


def test_on_a_strip_further_right_favours_the_claim(findings):
    for judgement in findings.judgements():
        low, high = (float(Strip(judgement).at(v)[:-1]) for v in (judgement.low, judgement.high))
        assert 0 < min(low, high) <= max(low, high) < 100
        assert low >= high if judgement.claim.quantity.lower else low <= high


def test_skipped_claims_are_named(model, prompts):
    text = Page(page.render([run(model, prompts, replace(SMALL, skip=only("shell")))])).text
    untested = text[text.index(f"{len(CLAIMS) - 2} of {len(CLAIMS)} not tested") :]
    assert "Frozen F collapses" in untested[: untested.index("Effect and controls")]


def test_findings_without_the_newer_results_and_fields_still_render(findings):
    found = {k: v for k, v in findings.found.items() if k not in ("picture", "variance")}
    found["tracking"] = pdsf.Result.load(Path(__file__).parent / "data/format-1/Tracking.pdsf")
    text = Page(page.render([replace(findings, found=found)])).text
    assert "kept no variance by step" in text
    assert "Thin shell" in text and "commonest anchors" not in text


def test_the_page_stands_alone(content, parsed):
    assert len(content) < 10e6
    assert content.count(b"* plotly.js v") == 1
    assert not [attrs for _, attrs in parsed.tags if "src" in attrs]
    (policy,) = [attrs["content"] for _, attrs in parsed.tags if "http-equiv" in attrs]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")


def test_html_in_prompts_names_and_outputs_stays_text(parsed):
    assert MARKUP in parsed.text
    assert not [tag for tag, attrs in parsed.tags if tag == "img" or attrs.get("id") == "mine"]
    drawn = json.dumps(parsed.figures)
    assert "&lt;img" in drawn
    assert "<img" not in drawn


def test_many_long_prompts_do_not_swell_the_page(findings):
    count, run = 3000, findings["generation"]

    def many(frame):
        some = frame[frame["prompt"] == 1]
        copies = some.loc[some.index.repeat(count)].reset_index(drop=True)
        return copies.assign(prompt=copies.index % count)

    texts = ["word " * 800] * count
    spread = {
        f: {k: v[1:2] * count for k, v in getattr(run, f).items()} for f in ("texts", "marks")
    }
    large = {
        "projection": replace(
            findings["projection"], frame=many(findings["projection"].frame).assign(text=texts[0])
        ),
        "generation": replace(run, frame=many(run.frame), prompts=texts, **spread),
    }
    assert len(page.render([Findings(replace(findings.info, prompts=count), large)])) < 6e6


def test_sections_that_cannot_apply_say_why(model):
    findings = run(model, pdsf.PromptSet(pdsf.prompts.narrative()[:3]))
    text = Page(page.render([findings])).text
    assert "these prompts have none" in text
    assert "needs at least 10 prompts" in text
    assert {j.verdict for j in findings.judgements()} == {"not tested"}
    assert "at least 20 prompts" in verdicts(findings)["Narrow D and S"].reason
    assert not re.search(r"\bnan\b", "\n".join(page.summary(findings, "shell")) + text)


def test_geometry_survives_a_generation_too_long_for_the_context(model, prompts):
    settings = ReportOptions(tokens=tiny.CONTEXT, skip=only("shell", "generation"))
    found = verdicts(run(model, prompts, settings))
    assert found["Thin shell"].verdict != "not tested"
    assert "the context of" in found["D reframes"].reason


@pytest.fixture(scope="module")
def paper_files(tmp_path_factory):
    """Bundled prompts under the names, and in the nesting, of the paper's files."""
    folder = tmp_path_factory.mktemp("paper")
    narrative = pdsf.prompts.narrative()
    sets = pdsf.prompts.factual()[::5], narrative[::-1], narrative[::2]
    for file, prompts in zip(replication.FILES.values(), sets, strict=True):
        groups = [
            {"group_id": group, "variants": [{"prompt": text} for text in rows["text"]]}
            for group, rows in prompts.frame.groupby("group", sort=False)
        ]
        (folder / file).write_text(json.dumps({"groups": groups}))
    return folder


def test_a_replication_uses_the_papers_settings(model, paper_files):
    chosen = ReportOptions(seeds=1, skip=only("dimension", "angle", "discrimination", "generation"))
    task = replication.paper_tasks(paper_files, chosen)[1]
    assert task.settings.tokens == 64
    findings = run(model, task.prompts, replace(task.settings, tokens=3))

    paper = {"method": "paper", "prepend_bos": False}
    adaptive = pdsf.fit(model, task.prompts, **paper)
    fixed = pdsf.fit(model, task.prompts, ranks={"D": 12, "S": 16}, **paper)
    pd.testing.assert_frame_equal(findings["dimension"].frame, adaptive.dimension().frame)
    assert findings["dimension"].provenance["ranks"] == {}
    assert findings["angle"].provenance["ranks"] == {"D": 12, "S": 16}
    own = fixed.discrimination(tiny.LAYERS - 2, controls=False).frame.set_index("bin")["value"]
    assert verdicts(findings)["Reversal in F"].value == pytest.approx(own["F"])
    first = task.prompts[:80]
    expected = pdsf.fit(model, first, **paper).generate(first, max_new_tokens=3)
    assert findings["generation"].tokens == expected.tokens
    beside = replication.beside_published([findings]).set_index("Quantity")
    immediate = expected.summary().set_index("condition").loc["D", "paper_immediate"]
    assert beside.loc["Immediate divergence, D"].tolist() == ["SpecB", "64.0%", f"{immediate:.1%}"]


@pytest.mark.parametrize(("command", "written"), [("report", "out"), ("study", "out/index.html")])
def test_both_commands_set_the_published_figures_beside_a_replication(
    paper_files, tmp_path, command, written
):
    model = str(tiny.save_folder(tmp_path / "model"))
    skipped = ",".join(name for name in EXPERIMENTS if name != "dimension")
    options = ["--replicate", str(paper_files), "--skip", skipped, "-o", str(tmp_path / "out")]
    assert cli.main([command, model, *options]) == 0
    text = Page((tmp_path / written).read_bytes()).text
    assert re.search(r"SpecAWidth of D3\.97 ± 0\.75\d+\.\d\d", text)
    assert "DiverseAngle to the main axes, degrees84 to 87–" in text


@pytest.mark.real
def test_in_a_browser_it_draws_with_no_request_no_error_and_no_upload_button(
    content, parsed, tmp_path
):
    (path := tmp_path / "report.html").write_bytes(content)
    requests, errors = [], []
    with chromium() as tab:
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda line: line.type == "error" and errors.append(line.text))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-drawn]", timeout=120_000)
        buttons = tab.locator(".modebar-btn").evaluate_all("all => all.map(b => b.dataset.title)")
        assert tab.locator(".js-plotly-plot").count() == len(parsed.figures)
        assert tab.locator("img, #mine, a[href^=http]").count() == 0
        assert MARKUP in tab.title()
        assert requests == [path.as_uri()]
        with tab.expect_download():
            tab.locator(".modebar-btn[data-title^=Download]").first.dispatch_event("click")
    assert errors == []
    local = {"Download plot as a PNG", "Zoom", "Pan", "Zoom in", "Zoom out", "Autoscale"}
    assert set(buttons) == local | {"Reset axes"}


@pytest.mark.real
def test_in_a_narrow_browser_the_contents_open_and_the_outputs_filter(findings, tmp_path):
    few = replace(findings, found={"generation": findings["generation"]})
    (path := tmp_path / "report.html").write_bytes(page.render([few]))
    labelled = few.outcomes("generation").frame
    labels = labelled["outcome"].mask(labelled["flagged"], "Baseline degenerate")
    kept = labels[labelled["condition"] == "D"].value_counts()
    with chromium(width=800) as tab:
        tab.goto(path.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") == 800
        tab.click(".contents summary")
        tab.click(".contents >> text=The outputs")
        assert tab.url.endswith("#outputs-1") and not tab.is_visible(".contents a")
        browser = tab.locator("#outputs-1")
        rows = browser.locator("details:visible")
        changed = labelled.query("prompt == 1")["first_divergence"].count()
        assert rows.nth(1).locator(".pdsf-changes > span:visible").count() == changed > 0
        browser.get_by_label("Find text").fill(few["generation"].prompts[3].upper())
        assert rows.count() == 1
        browser.get_by_label("Find text").fill("")
        for name in {*labelled["condition"], *labels} - {"D", kept.index[-1]}:
            browser.get_by_label(name, exact=True).uncheck()
        assert rows.count() == kept.iloc[-1] < SMALL.behaviour_prompts
