// Decides in the browser whether a result is current, as the kernel may be busy with another cell.
// The model's traits are described in panel.py.

const PAUSE_MS = 300; // changes that follow each other faster than this make one run

function render({ model, el }) {
  el.classList.add("pdsf-panel");
  el.innerHTML = '<p role="status"></p><div class="pdsf-results"></div>';
  const [status, results] = el.children;
  const names = Object.keys(model.get("wanted")).filter((name) => name !== "attempt");
  let typing = false;
  let timer, drawn;

  const onScreen = () => Object.fromEntries(names.map((name) => [name, model.get(name)]));

  function ask(again) {
    model.set("wanted", { ...onScreen(), attempt: model.get("wanted").attempt + Number(again) });
    model.save_changes();
  }

  function update() {
    const { settings, doing, html } = model.get("shown");
    const now = { ...model.get("wanted"), ...onScreen() };
    const matches = Object.keys(now).every((name) => now[name] === settings[name]);
    const current = matches && !doing;
    if (current && html !== drawn) results.innerHTML = drawn = html;
    results.classList.toggle("pdsf-stale", !current);
    const next = typing ? "Press Shift+Enter or Run." : "Waiting for the kernel…";
    status.textContent = matches ? doing : `Out of date. ${next}`;
    clearTimeout(timer);
    if (!typing) timer = setTimeout(() => ask(false), PAUSE_MS);
  }

  // Events are caught on their way down, before the notebook or the text box acts on them.
  const listening = new AbortController();
  function listen(type, selector, act) {
    const handle = (event) => {
      if (!event.target.closest?.(selector) || !el.closest(".pdsf-explorer")?.contains(event.target)) return;
      act(event);
      update();
    };
    window.addEventListener(type, handle, { capture: true, signal: listening.signal });
  }

  function run() {
    typing = false;
    ask(true);
  }

  listen("input", "textarea", () => (typing = true));
  listen("focusout", "textarea", () => (typing = false));
  listen("click", ".pdsf-run", run);
  listen("keydown", "*", (event) => {
    if (event.key !== "Enter" || !event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    run();
  });
  for (const name of [...names, "wanted", "shown"]) model.on(`change:${name}`, update);
  update();
  return () => {
    listening.abort();
    clearTimeout(timer);
  };
}

export default { render };
