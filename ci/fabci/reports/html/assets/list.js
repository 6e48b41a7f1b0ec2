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
  constructor({ suites, cases }) {
    this.suites = suites;
    this.cases = cases;
    this.onSuiteChange = () => {};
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
    this.listen();
    this.filter();
    if (cases.length) showSection("cases");
  }

  listen() {
    byId("search").addEventListener("input", () => this.filter());
    for (const id of ["outcome", "suite", "order"]) {
      byId(id).addEventListener("change", () => this.filter());
    }
    byId("clear").addEventListener("click", () => {
      this.showOnly("all");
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

  /** Drops the other filters, so that the list agrees with the cell that was chosen. */
  showOnly(suiteValue) {
    byId("search").value = "";
    byId("outcome").value = "all";
    byId("suite").value = suiteValue;
    this.filter();
  }

  toggleSuite(suite) {
    this.showOnly(this.suite === suite ? "all" : suite.index);
    if (this.suite) byId("count").scrollIntoView({ block: "center" });
  }

  reveal(item) {
    this.showOnly(item.suite.index);
    const position = this.matching.indexOf(item);
    this.showPage(Math.floor(position / PAGE_SIZE));
    const entry = byId("list").children[position % PAGE_SIZE];
    entry.open = true;
    entry.querySelector("summary").focus({ preventScroll: true });
    entry.scrollIntoView();
  }

  filter() {
    const { suite } = this;
    const terms = searchTerms(byId("search").value);
    const outcome = byId("outcome").value;
    const [, wanted] = OUTCOME_FILTERS[outcome];
    this.matching = this.cases.filter(
      (item) => (!suite || item.suite === suite) && wanted(item) && caseMatches(item, terms),
    );
    if (byId("order").value === "slowest") this.matching.sort((a, b) => b.duration - a.duration);
    this.mark = highlighter(terms);
    byId("clear").hidden = !suite && !terms.length && outcome === "all";
    this.describe(suite);
    this.onSuiteChange(suite);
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
    const total = this.matching.length;
    const pages = Math.max(1, Math.ceil(total / PAGE_SIZE));
    this.page = Math.min(Math.max(page, 0), pages - 1);
    const first = this.page * PAGE_SIZE;
    const shown = this.matching.slice(first, first + PAGE_SIZE);
    setChildren(
      byId("list"),
      shown.map((item) => caseEntry(item, this.mark, isBad(item) || total === 1)),
    );

    const range =
      pages > 1 ? `${formatCount(first + 1)}–${formatCount(first + shown.length)} of ` : "";
    byId("count").textContent = total ? range + counted(total, "case") : "No case matches";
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
