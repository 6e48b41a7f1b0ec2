// The list of cases with its filters. Only one page of it is ever in the document.

const PAGE_SIZE = 25;

const OUTCOME_FILTERS = {
  all: ["All outcomes", () => true],
  bad: ["Failed or error", isBad],
  ...Object.fromEntries(
    Object.entries(OUTCOMES).map(([name, label]) => [
      name,
      [label, (item) => item.outcome === name],
    ]),
  ),
  flaky: ["Flaky", (item) => item.flaky],
  known: ["Known failure", (item) => item.knownFailure],
  fixed: ["Known failure that passed", nowPasses],
  changed: ["Measurement changed", (item) => item.metricChanges?.rows.some(hasChanged)],
  infrastructure: ["Infrastructure", (item) => item.infrastructure],
};

class CaseList {
  constructor({ suites, cells, cases }) {
    this.suites = suites;
    this.cases = cases;
    this.hosts = casesByHost(cases);
    const option = (value, label) => el("option", { value }, label);
    setChildren(
      byId("outcome"),
      Object.entries(OUTCOME_FILTERS).map(([key, [label]]) => option(key, label)),
    );
    setChildren(
      byId("suite"),
      option("all", "All suites"),
      suites.map((s) => option(s.index, s.name)),
    );
    const cellOptions = cells.map(({ index, name }) => option(`cell ${index}`, name));
    const hostOptions = this.hosts.map(({ name }) => option(`host ${name}`, name));
    setChildren(
      byId("place"),
      option("all", "All cells and hosts"),
      cells.length > 0 && el("optgroup", { label: "Cells" }, cellOptions),
      this.hosts.length > 1 && el("optgroup", { label: "Hosts" }, hostOptions),
    );
    byId("place").hidden = byId("place").length === 1;
    this.listen();
    this.filter();
    if (cases.length) showSection("cases");
  }

  listen() {
    byId("search").addEventListener("input", () => this.filter());
    for (const id of ["outcome", "place", "suite", "order"]) {
      byId(id).addEventListener("change", () => this.filter());
    }
    byId("clear").addEventListener("click", () => {
      this.showOnly();
      byId("search").focus();
    });
    byId("previous").addEventListener("click", () => this.goToPage(this.page - 1));
    byId("next").addEventListener("click", () => this.goToPage(this.page + 1));
    byId("page").addEventListener("change", (event) => {
      this.goToPage(event.target.valueAsNumber - 1);
    });
    byId("fold").addEventListener("click", () => {
      const open = !byId("list").querySelector(".case[open]");
      for (const entry of byId("list").children) entry.open = open;
    });
    byId("list").addEventListener("toggle", () => this.updateExpandButton(), { capture: true });
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input"))
        return;
      event.preventDefault();
      byId("search").focus();
    });
  }

  get suite() {
    return this.suites[Number(byId("suite").value)];
  }

  /** Sets one filter and drops the others, so that the list agrees with what was chosen. */
  showOnly(key = "suite", value = "all") {
    byId("search").value = "";
    for (const id of ["outcome", "place", "suite"]) byId(id).value = id === key ? value : "all";
    this.filter();
  }

  toggle(key, value) {
    if (byId(key).value === String(value)) return this.showOnly();
    this.showOnly(key, value);
    byId("count").scrollIntoView({ block: "center" });
  }

  /** Opens a case. If it is one of a group, it then stands for the group. */
  reveal(item, { inItsSuite = true } = {}) {
    this.showOnly("suite", inItsSuite ? item.suite.index : "all");
    const position = this.entries.findIndex(({ siblings }) => siblings.includes(item));
    this.entries[position].item = item;
    this.showPage(Math.floor(position / PAGE_SIZE));
    const entry = byId("list").children[position % PAGE_SIZE];
    entry.open = true;
    entry.querySelector("summary").focus({ preventScroll: true });
    entry.scrollIntoView();
  }

  filter() {
    const { suite } = this;
    const terms = searchTerms(byId("search").value);
    const [outcome, place, order] = ["outcome", "place", "order"].map((id) => byId(id).value);
    const [, wanted] = OUTCOME_FILTERS[outcome];
    const isThere = ({ cell, hosts }) =>
      place === "all" ||
      place === `cell ${cell?.index}` ||
      hosts.some((host) => place === `host ${host}`);
    const matching = this.cases.filter(
      (item) =>
        (!suite || item.suite === suite) &&
        isThere(item) &&
        wanted(item) &&
        caseMatches(item, terms),
    );
    if (order === "slowest") matching.sort((a, b) => b.duration - a.duration);
    const groups = groupBy(matching, (item) => (order === "failures" && item.group) || item);
    this.entries = [...groups.values()].map((siblings) => ({ item: siblings[0], siblings }));
    this.matches = matching.length;
    this.mark = highlighter(terms);
    byId("clear").hidden = !suite && !terms.length && outcome === "all" && place === "all";
    this.describe(suite);
    for (const button of document.querySelectorAll(".cell")) {
      const { filter, value } = button.dataset;
      button.setAttribute("aria-pressed", byId(filter).value === value);
    }
    this.showPage(0);
  }

  describe(suite) {
    const facts = Object.entries(suite ? { host: suite.host, ...suite.properties } : {});
    byId("properties").hidden = !suite;
    setChildren(
      byId("properties"),
      facts.map(([name, value]) => value && el("li", {}, `${name}: ${value}`)),
    );
  }

  goToPage(page) {
    this.showPage(Math.floor(page) || 0);
    byId("list").focus({ preventScroll: true });
    byId("cases").scrollIntoView();
  }

  showPage(page) {
    const total = this.entries.length;
    const pages = Math.max(1, Math.ceil(total / PAGE_SIZE));
    this.page = Math.min(Math.max(page, 0), pages - 1);
    const first = this.page * PAGE_SIZE;
    const shown = this.entries.slice(first, first + PAGE_SIZE);
    setChildren(
      byId("list"),
      shown.map(({ item, siblings }) => {
        const open = (isBad(item) && item.group?.rank !== "wrapper") || total === 1;
        return caseEntry(item, siblings, this.mark, open);
      }),
    );

    const range =
      pages > 1 ? `${formatCount(first + 1)}–${formatCount(first + shown.length)} of ` : "";
    const cases = counted(this.matches, "case");
    const what = total < this.matches ? `${counted(total, "row")} for ${cases}` : cases;
    byId("count").textContent = total ? range + what : "No case matches";
    byId("pager").hidden = pages === 1;
    byId("previous").disabled = this.page === 0;
    byId("next").disabled = this.page === pages - 1;
    Object.assign(byId("page"), { max: pages, value: this.page + 1 });
    byId("pages").textContent = formatCount(pages);
    byId("fold").hidden = !total;
    this.updateExpandButton();
  }

  updateExpandButton() {
    byId("fold").textContent = byId("list").querySelector(".case[open]")
      ? "Collapse all"
      : "Expand all";
  }
}
