// The grid of the matrix, which grid.py lays out, and tiles for the results that are in no cell.

const TONES = ["failed", "error", "skipped", "flaky", "passed"];
const worstFirst = (a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone);

/** A button that shows a result, and narrows the list to its cases by the filter `key`. */
function resultButton(name, { tone, lines }, [key, value], list, { named = true } = {}) {
  const [headline, ...rest] = lines[0].split(", ");
  const others = [rest.join(", "), ...lines.slice(1)].filter(Boolean);
  return el(
    "button",
    {
      type: "button",
      class: `cell ${tone}`,
      title: name,
      "data-filter": key,
      "data-value": value,
      "aria-label": [name, ...lines].join(", "),
      "aria-pressed": false,
      onclick: () => list.toggle(key, value),
    },
    named && el("span", {}, name),
    el("span", { class: "signed" }, headline),
    others.map((line) => el("small", { class: "quiet" }, line)),
  );
}

function gridTable({ axes, headings, rows }, cells, list) {
  const place = (index) => {
    if (index === null) return el("td", { class: "quiet" }, "not run");
    const cell = cells[index];
    const filter = ["place", `cell ${index}`];
    return el("td", {}, resultButton(cell.name, cell, filter, list, { named: false }));
  };
  const row = ([name, own]) => el("tr", {}, el("th", { scope: "row" }, name), own.map(place));
  const columns = headings.map((heading) => el("th", { scope: "col" }, heading));
  return el(
    "table",
    { "aria-label": `Results by ${axes.join(", ")}` },
    el("thead", {}, el("tr", {}, el("td"), columns)),
    el("tbody", {}, rows.map(row)),
  );
}

function showMatrix({ suites, cells, grid }, list) {
  if (!suites.length) return;
  const tiles = (some, resultOf) =>
    some
      .toSorted((a, b) => worstFirst(resultOf(a), resultOf(b)))
      .map((one) => resultButton(one.name, resultOf(one), ["suite", one.index], list));
  const outside = suites.filter((suite) => suite.outside);
  setChildren(
    byId("tiles"),
    tiles(outside, (suite) => suite.outside),
  );
  if (cells.length) {
    setChildren(byId("grid"), gridTable(grid, cells, list));
    const all = () =>
      el(
        "div",
        { class: "tiles" },
        tiles(suites, (suite) => suite.result),
      );
    const summary = el("summary", { class: "quiet" }, "By suite");
    byId("matrix").append(lazyDetails({ id: "by-suite" }, summary, all));
  } else {
    byId("matrix").querySelector("h2").textContent = "Suites";
  }
  showSection("matrix");
}
