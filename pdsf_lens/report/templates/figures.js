// Plotly offers by default to upload a chart, and links to its site. A report does neither.
const config = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtonsToRemove: ["sendChartToCloud", "sendDataToCloud", "select2d", "lasso2d"],
};

(async () => {
  for (const place of document.querySelectorAll("[data-figure]")) {
    const { data, layout } = JSON.parse(place.previousElementSibling.textContent);
    await Plotly.newPlot(place, data, layout, config);
    await new Promise((resume) => setTimeout(resume)); // so that the page scrolls meanwhile
  }
  document.body.dataset.drawn = "all";
})();
