"""A Sphinx extension that completes each API entry with its arguments and what it returns.

An argument that many calls share is described here, once. A docstring's own description comes
first, and an argument with neither fails the build.
"""

import inspect
import re

from sphinx.util import logging

import pdsf_lens

LAYER = ":ref:`block or depth <states-layers-and-anchors>`"
BIN = ":doc:`bin <concepts>`"
EDIT = ":doc:`edit <edits>`"
# By the argument's name, or by `function.argument` where one call gives it another meaning.
ARGUMENTS = {
    "a": "the name of a condition, or another run to compare with this one.",
    "Outcomes.compare.a": f"the first {LAYER}.",
    "Outcomes.compare.b": "the one to subtract from it.",
    "about": '`"origin"`, the default, or `"mean"` to act only on what sets a prompt apart.',
    "anchor": '`"fixed"` keeps the first prediction, and `"follow"` takes each step\'s.',
    "AtPositions.anchor": '`"own"`, the default, or `"last"` for the prompt\'s anchor.',
    "WholePrompt.anchor": '`"own"`, the default, or `"last"` for the prompt\'s anchor.',
    "with_anchor.anchor": "any anchor that `fit` takes.",
    "anchors": "a list of anchors, or a dict of named ones.",
    "axis": "which principal axis of the bin, from 0.",
    "b": "the condition, or a list of them, to subtract from `a`.",
    "bin": f"the name of a {BIN}, or directions of your own where an edit takes it.",
    "bins": f"one {BIN} or a list of them.",
    "bos": "whether to edit the BOS token too.",
    "cache": "an `ActivationCache`.",
    "continuations": "the text or ids to score: one for all prompts, or one for each.",
    "conversations": 'a list of lists of `{"role", "content"}` dicts.',
    "coordinates": "`[..., rank]`, in the bin's basis.",
    "count": "how many prompts to show at each end.",
    "data": "what `to_dict` returned.",
    "device": 'such as `"cpu"` or `"cuda:1"`; by default CUDA if there is one.',
    "directions": "each new bin's directions, under its name.",
    "donors": "the prompts to take from: one for all prompts, or one for each.",
    "draw": "a function from the batch's texts and numbers to a tensor with a row for each.",
    "dtype": '`"float32"`, `"bfloat16"` or `"float16"`.',
    "edit": f"an {EDIT}.",
    "edits": f"an {EDIT}, or a dict of named ones.",
    "Chain.edits": "the edits, in the order in which they act.",
    "enabled": "whether the :doc:`fast paths <performance>` may be used.",
    "estimator": 'one estimator of the :doc:`measure <controls>`, or `"all"`.',
    "factor": "what to multiply the part by.",
    "factors": "for each factor, a 0 or 1 per prompt.",
    "from_frame.factors": "the names of the factor columns.",
    "figure": "a figure from any `.plot()`.",
    "frame": "a DataFrame, or a Hugging Face `Dataset`.",
    "group": "the column of groups, or False for none.",
    "groups": "a label for each prompt.",
    "height": "in inches.",
    "hooked": "whether to load a `HookedTransformer` in place of a bridge.",
    "judge": "a function that gives the :doc:`labels <outcomes>` in place of the automatic rules.",
    "kind": '`"no anchor"`, `"random"` or `"steps"`.',
    "lag": "how many steps to delay the part by; by default it is held at step 0.",
    "lags": "the delays to try, in steps.",
    "layer": f"a {LAYER}.",
    "layers": f'a {LAYER}, a list of them, or `"all"`.',
    "like": "rows whose covariance the direction is drawn with.",
    "limit": "the most prompts to show.",
    "mask": "the attention mask of the batch that was run.",
    "max_new_tokens": "the most tokens to generate for each prompt.",
    "measure": "which of the compared measures to draw.",
    "measures": "the names of the :doc:`measures <controls>` to compare.",
    "model": "a :doc:`TransformerLens model <models>`.",
    "n_layers": "how many blocks the model has.",
    "name": "what figures and reports call the set.",
    "options": "`controls=False` skips the :doc:`controls <controls>` and intervals. `seed=42` "
    "and `draws=39` say how they are drawn.",
    "lag_response.options": "those of `generate`.",
    "other": "another lens.",
    "outcome": "the :doc:`outcome <outcomes>` whose share is compared.",
    "outcomes": "the result of `outcomes()`, to label and filter the outputs by.",
    "path": "the file.",
    "points": "the size of the text.",
    "positions": "which tokens of each prompt, counted from 0 or, if negative, from the end.",
    "prompt": "one text; by default the first fitted prompt.",
    "prompts": "a text, a list of texts or a :doc:`prompt set <prompts>`.",
    "push": "how far to move the state, as a share of its length.",
    "pushes": "how far to move the state, as shares of its length.",
    "residuals": "whether to keep your prompts and their states in the file.",
    "seed": "seeds the random draws.",
    "site": 'the place in a block, such as `"resid_post"` or `"mlp_out"`.',
    "slider": "whether to keep the other layers behind a slider.",
    "state": "other states of the same shape.",
    "steps": "a step, or several. Step 0 is the prompt's last token.",
    "temperature": "0 takes the likeliest token, and more samples.",
    "tensor": "any `[..., d_model]` tensor.",
    "text": "one prompt.",
    "from_frame.text": "the column of prompts.",
    "to": "the edit whose angle is matched.",
    "tokens": "the :ref:`anchors <states-layers-and-anchors>`, as ids or one-token strings.",
    "top": "how many tokens to list at each end.",
    "value": "which column to draw.",
    "variant": '`"observed"` for the whole part, or `"variance"` for what differs between prompts.',
    "variants": 'the :doc:`variants <controls>` to show, or `"all"`.',
    "vector": "`[d_model]`, or one for each row.",
    "vectors": "a tensor or an array, `[d_model]` or `[n, d_model]`.",
    "width": "in inches.",
}
# By a pattern in the return annotation. A public class is linked instead.
RETURNS = {
    "PartsByLayer": "the :class:`Parts`, which also have `.frame`, `.summary()` and `.plot()`.",
    "Figure": "a Plotly figure.",
    "DataFrame": "a pandas DataFrame.",
    "Path": "the path of the file that was written.",
    "Iterator": "a context manager, which gives the arguments for the model's `generate`.",
    "Hook": "a list of hook names with their functions.",
    "Callable": "a judge for `classify`.",
    "dict": "a dict.",
    r"list\[str": "a label for each pair.",
    "Tensor|Vectors|Coordinates": "a tensor.",
    "Self": "the saved result.",
    r"\bint\b": "a whole number.",
    r"\bstr\b": "a string of HTML.",
}
RETURNED_BY = {"load": "the model.", "Lens.explore": "the :doc:`explorer <explorer>`."}
NEVER_BUILT = pdsf_lens.Lens, pdsf_lens.Parts, pdsf_lens.Step, pdsf_lens.Run


def complete(app, what, name, thing, options, lines):
    given = "\n".join(lines)
    made_by_us = what == "class" and issubclass(thing, (pdsf_lens.Result, *NEVER_BUILT))
    if what not in ("class", "function", "method") or made_by_us:
        return
    signature, short, fields = inspect.signature(thing), name.removeprefix("pdsf_lens."), []
    for argument in (argument for argument in signature.parameters if argument != "self"):
        if not re.search(rf"^:param [^:]*\b{argument}\b[^:]*:", given, re.MULTILINE):
            keys = f"{short}.{argument}", f"{short.rpartition('.')[2]}.{argument}", argument
            if text := next(filter(None, map(ARGUMENTS.get, keys)), None):
                fields.append(f":param {argument}: {text}")
            else:
                logging.getLogger(__name__).warning(f"{name} does not describe {argument}.")
    returns = str(signature.return_annotation)
    if (kind := re.sub(r"\W+$", "", returns).rpartition(".")[2]) in pdsf_lens.__all__:
        fields.append(f":returns: :class:`{kind}`")
    elif what != "class":
        found = [text for pattern, text in RETURNS.items() if re.search(pattern, returns)]
        fields += [f":returns: {text}" for text in filter(None, [RETURNED_BY.get(short), *found])][
            :1
        ]
    own = (i for i, line in enumerate(lines) if line.startswith((":param", ">>>")))
    at = next(own, len(lines))
    lines[at:at] = ["", *fields] + [""] * (not "".join(lines[at : at + 1]).startswith(":param"))


def setup(app):
    app.connect("autodoc-process-docstring", complete, priority=600)  # after Napoleon
