"""A page that stands alone: Plotly inside it once, and a policy that forbids every request."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from pdsf_lens.claims.glossary import CONTROLS, TERMS, terms_in
from pdsf_lens.claims.judgement import VERDICTS
from pdsf_lens.report.strips import Strip


@cache
def _scripts() -> tuple[str, str]:
    own = resources.files("pdsf_lens.report") / "templates" / "figures.js"
    # A browser hashes a script after it has turned every line break into a line feed.
    return get_plotlyjs().replace("\r\n", "\n"), own.read_text(encoding="utf-8")


def _policy(scripts: Sequence[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )


def _packed(figure: go.Figure) -> str:
    """A figure's JSON, which repeats itself a great deal, as `figures.js` unpacks it."""
    return base64.b64encode(zlib.compress(figure.to_json().encode(errors="replace"))).decode()


@cache
def _templates(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(p) for p in (package, "pdsf_lens.report")])
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["packed"] = _packed
    templates.filters["terms"] = terms_in
    templates.filters["sentence"] = lambda text: text[:1].upper() + text[1:]
    templates.globals.update(verdicts=VERDICTS, controls=CONTROLS, terms=TERMS, Strip=Strip)
    return templates


def document(package: str, template: str, **content: Any) -> bytes:
    """Fill one of a package's templates, which extends `base.html`."""
    shared = {"scripts": _scripts(), "policy": _policy(_scripts())}
    page = _templates(package).get_template(template).render(**shared, **content)
    return page.encode(errors="replace")
