// Plotly offers by default to upload a chart, and links to its site. A report does neither.
const config = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtonsToRemove: ["sendChartToCloud", "sendDataToCloud", "select2d", "lasso2d"],
};

function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

const contents = document.querySelector(".contents");
contents.querySelector("div").addEventListener("click", () => (contents.open = false));

// A browser of outputs has no script of its own, so its search box works only here.
for (const box of document.querySelectorAll(".pdsf-search")) {
  box.hidden = false;
  const rows = box.closest(".pdsf-outputs").querySelectorAll("details");
  const filter = () => {
    const wanted = box.value.toLowerCase();
    for (const row of rows) {
      const texts = [...row.querySelectorAll(".pdsf-prompt, .pdsf-text")];
      row.hidden = !texts.some((text) => text.textContent.toLowerCase().includes(wanted));
    }
  };
  box.addEventListener("input", filter);
}

(async () => {
  for (const place of document.querySelectorAll("[data-figure]")) {
    const { data, layout } = await unpacked(place.dataset.figure);
    layout.font = { color: "#39424c" }; // this page is always light
    await Plotly.newPlot(place, data, layout, config);
    await new Promise((resume) => setTimeout(resume)); // so that the page scrolls meanwhile
  }
  document.body.dataset.drawn = "all";
})();
