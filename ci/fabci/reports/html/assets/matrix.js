// The grid of compilers, modes and providers, and tiles for the suites that do not fit in it.

function belongsInGrid({ kind, properties }) {
  if (kind === "comparison") return false;
  return properties.compiler && properties.mode && (kind === "build" || properties.provider);
}

/**
 * Returns the CSS class of a suite's cell, the count of its worst outcome, and its other counts.
 * A suite in which nothing passed is never green.
 */
function suiteStatus({ counts, flaky }) {
  const [first, ...rest] = Object.keys(OUTCOMES).filter((outcome) => counts[outcome]);
  const phrase = (outcome) =>
    outcome === "error"
      ? counted(counts.error, "error")
      : `${formatCount(counts[outcome])} ${outcome}`;
  const others = [...rest.map(phrase), flaky && `${formatCount(flaky)} flaky`].filter(Boolean);
  const tone = first === "passed" && flaky ? "flaky" : (first ?? "skipped");
  return [tone, first ? phrase(first) : "no cases", others.join(", ")];
}

function suiteCell(suite, label, list) {
  const [tone, headline, rest] = suiteStatus(suite);
  return el(
    "button",
    {
      type: "button",
      class: `cell ${tone}`,
      title: suite.name,
      "data-suite": suite.index,
      "aria-label": [suite.name, headline, rest].filter(Boolean).join(", "),
      "aria-pressed": false,
      onclick: () => list.toggleSuite(suite),
    },
    label && el("span", {}, label),
    el("span", { class: "signed" }, headline),
    el("small", { class: "quiet" }, rest || "\u00a0"),
  );
}

/** Returns labels that tell apart the suites that share one cell of the grid. */
function cellLabels(suites) {
  const labels = suites.map(({ kind, properties: { project, variant, shard } }) =>
    [kind === "build" && suites.length > 1 && project, variant, shard && `shard ${shard}`]
      .filter(Boolean)
      .join(", "),
  );
  return new Set(labels).size === labels.length ? labels : suites.map((suite) => suite.name);
}

function gridTable(suites, list) {
  const natural = new Intl.Collator("en", { numeric: true }).compare;
  // No provider is called "", so that is the column of the builds, and it sorts first.
  const columnOf = (suite) => (suite.kind === "build" ? "" : suite.properties.provider);
  const columns = [...groupBy(suites, columnOf).keys()].sort(natural);
  const rows = groupBy(suites, ({ properties }) => `${properties.compiler} ${properties.mode}`);
  const place = (here) => {
    if (!here) return el("td", { class: "quiet" }, "not run");
    here.sort((a, b) => natural(a.name, b.name));
    return el(
      "td",
      {},
      cellLabels(here).map((label, i) => suiteCell(here[i], label, list)),
    );
  };
  const row = (name) => {
    const places = groupBy(rows.get(name), columnOf);
    return el(
      "tr",
      {},
      el("th", { scope: "row" }, name),
      columns.map((c) => place(places.get(c))),
    );
  };
  const headings = columns.map((column) => el("th", { scope: "col" }, column || "build"));
  return el(
    "table",
    { "aria-label": "Results by compiler and mode, and by provider" },
    el("thead", {}, el("tr", {}, el("td"), headings)),
    el("tbody", {}, [...rows.keys()].sort(natural).map(row)),
  );
}

function showMatrix({ suites }, list) {
  if (!suites.length) return;
  const placed = suites.filter(belongsInGrid);
  if (placed.length) setChildren(byId("grid"), gridTable(placed, list));
  else byId("matrix").querySelector("h2").textContent = "Suites";
  const others = suites.filter((suite) => !belongsInGrid(suite));
  setChildren(
    byId("tiles"),
    others.map((suite) => suiteCell(suite, suite.name, list)),
  );
  list.onSuiteChange = (chosen) => {
    for (const cell of byId("matrix").querySelectorAll(".cell")) {
      cell.setAttribute("aria-pressed", Number(cell.dataset.suite) === chosen?.index);
    }
  };
  showSection("matrix");
}
