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

(async () => {
  for (const place of document.querySelectorAll("[data-figure]")) {
    const { data, layout } = await unpacked(place.dataset.figure);
    await Plotly.newPlot(place, data, layout, config);
    await new Promise((resume) => setTimeout(resume)); // so that the page scrolls meanwhile
  }
  document.body.dataset.drawn = "all";
})();
