// The heat map of each check of the fabric. reports/heat_map.py works out its cells.

const MOST_ROWS_WITH_FIGURES = 16;
const LINK_STATES = {
  dead: { tone: "failed", sign: "✕", words: "dead" },
  slow: { tone: "error", sign: "!", words: "slow" },
  unmeasured: { tone: "skipped", sign: "?", words: "not measured" },
  good: { tone: "passed", sign: "", words: "good" },
};

const formatBandwidth = (value) =>
  value >= 100 ? formatCount(Math.round(value)) : formatValue(Number(value.toPrecision(3)));

function heatCell(cell, map, hasFigures, reveal) {
  if (!cell) return el("td");
  const { tone, sign, words } = LINK_STATES[cell.state];
  const figure = cell.bandwidth === null ? "" : formatBandwidth(cell.bandwidth);
  const label = [cell.case, words, figure && `${figure} MB/s`].filter(Boolean).join(", ");
  const button = el(
    "button",
    {
      type: "button",
      class: `heat ${tone}`,
      title: label,
      "aria-label": label,
      onclick: () => reveal(cell.case),
    },
    hasFigures ? [sign, figure].filter(Boolean).join(" ") : sign,
  );
  if (cell.state === "good") {
    // The page's security policy forbids a style attribute, but not this.
    const share = Math.min(cell.bandwidth / map.median, 1.25) / 1.25;
    button.style.setProperty("--heat", percent(0.05 + 0.5 * share ** 2));
  }
  return el("td", {}, button);
}

function heatMapFigure(suite, cases, list) {
  const map = suite.heat_map;
  const hasFigures = map.labels.length <= MOST_ROWS_WITH_FIGURES;
  const reveal = (name) => {
    const item = cases.find((one) => one.suite === suite && one.name === name);
    if (item) list.reveal(item);
  };
  const heading = (scope) => (label, index) =>
    el("th", { scope, class: map.is_bad[index] ? "failed signed" : "" }, el("span", {}, label));
  const rows = map.cells.map((row, index) =>
    el(
      "tr",
      {},
      heading("row")(map.labels[index], index),
      row.map((cell) => heatCell(cell, map, hasFigures, reveal)),
    ),
  );
  const notes = [
    `MB/s over ${suite.properties.transport} from the host of each row to the host of each column.`,
    map.median && `The median is ${formatBandwidth(map.median)}, and stronger green is faster.`,
    map.hosts_per_row > 1 &&
      `A row has ${map.hosts_per_row} hosts, and a cell shows the worst of its links.`,
    "! is slow, ✕ is dead and ? was not measured. Choose a cell to see its case.",
  ];
  return el(
    "figure",
    { class: "panel" },
    el("figcaption", {}, el("h3", {}, suite.name)),
    el("p", { class: "quiet" }, notes.filter(Boolean).join(" ")),
    el(
      "div",
      { class: hasFigures ? "heat-map" : "heat-map dense" },
      el(
        "table",
        {},
        el("thead", {}, el("tr", {}, el("td"), map.labels.map(heading("col")))),
        el("tbody", {}, rows),
      ),
    ),
  );
}

function showHeatMaps({ suites, cases }, list) {
  const checks = suites.filter((suite) => suite.heat_map);
  if (!checks.length) return;
  setChildren(
    byId("heat-maps"),
    checks.map((suite) => heatMapFigure(suite, cases, list)),
  );
  showSection("fabric");
}
