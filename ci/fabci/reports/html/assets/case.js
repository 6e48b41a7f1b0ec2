// One case in the list. `mark` is a function that highlights the search terms in a text.

/** Only a path that stays below logs/ becomes a link. */
function logLink(path) {
  const parts = path.split("/");
  if (parts[0] !== "logs" || parts.includes("..")) return el("span", { class: "log quiet" }, path);
  return el("a", { class: "log", href: parts.map(encodeURIComponent).join("/") }, "Full log");
}

function outputPane({ role, command, status, log, excerpt, backtrace }, mark) {
  const block = (kind, text) => text && el("pre", { class: kind }, mark(text));
  return el(
    "div",
    { class: "output" },
    el(
      "div",
      {},
      el("h3", {}, role),
      status && el("span", { class: "status" }, mark(status)),
      log && logLink(log),
    ),
    block("command", command),
    block("excerpt", excerpt),
    block("backtrace", backtrace),
  );
}

async function copyText(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // A page that is served over plain HTTP has no clipboard API.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}

function reproduceBox(command) {
  const text = el("pre", {}, command);
  const button = el("button", { type: "button", "aria-live": "polite" }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copyText(text)) ? "Copied" : "Press Ctrl+C";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  return el("div", { class: "reproduce" }, el("h3", {}, "Reproduce"), text, button);
}

function outputPanes({ outputs }, mark) {
  const panes = outputs.map((output) => outputPane(output, mark));
  return panes.length > 0 && el("div", { class: "outputs" }, panes);
}

/** The last attempt is the case itself. Its reason is already shown above the attempts. */
function attemptList(item, mark) {
  const last = { ...item, outcome: item.flaky ? "passed" : item.outcome, reason: "" };
  return [...item.earlier, last].map((attempt, i) =>
    el(
      "div",
      { class: `attempt ${attempt.outcome}` },
      el(
        "h3",
        {},
        el("span", { class: "signed" }, `Attempt ${i + 1}: ${OUTCOMES[attempt.outcome]}`),
        attempt.duration > 0 && el("span", { class: "quiet" }, formatDuration(attempt.duration)),
      ),
      attempt.reason && el("p", { class: "reason" }, mark(attempt.reason)),
      outputPanes(attempt, mark),
    ),
  );
}

const MOST_SIBLINGS = 200;

/** Lists the cases that failed for the same cause: each test with links to it in its cells. */
function siblingTable(item, siblings, mark) {
  const testOf = (one) => (one.role === "job" && one.cell ? one.name.split("(")[0] : one.name);
  const link = (one) =>
    caseLink(
      one,
      { title: `${one.suite.name}: ${one.reason}`, "aria-current": one === item },
      one.cell?.name ?? one.suite.name,
    );
  const rows = [...groupBy(siblings.slice(0, MOST_SIBLINGS), testOf)].map(([test, own]) =>
    el("tr", {}, el("th", { scope: "row" }, mark(test)), el("td", {}, own.map(link))),
  );
  const more = siblings.length - MOST_SIBLINGS;
  return el(
    "div",
    { class: "siblings" },
    el("h3", {}, `The same in ${counted(siblings.length, "case")}`),
    el("div", {}, el("table", {}, rows)),
    more > 0 &&
      el("p", { class: "quiet" }, `The order "each case" lists ${formatCount(more)} more.`),
  );
}

function caseDetails(item, siblings, mark) {
  const note = (text) => el("p", { class: "quiet" }, text);
  const { knownFailure, reason } = item;
  const parts = [
    reason && el("p", { class: "reason" }, mark(reason)),
    !reason.includes(knownFailure) && note(["Listed as a known failure: ", mark(knownFailure)]),
    siblings.length > 1 && siblingTable(item, siblings, mark),
    item.metricChanges && metricChangeList(item),
    item.earlier.length ? attemptList(item, mark) : outputPanes(item, mark),
    item.measurementsLeftOut && note("The measurements are left out here. results.json has them."),
    item.textLeftOut && note("The log text is left out of this page. results.json has it."),
    item.detailsLeftOut && note("Commands and output are left out here. results.json has them."),
    item.reproduce && reproduceBox(item.reproduce),
    item.history && historyDetails(item),
    el(
      "p",
      { class: "facts quiet" },
      item.started > 0 && el("span", {}, `Started ${formatInstant(item.started)}`),
      item.hosts.length > 0 &&
        el("span", { class: "hosts" }, "Ran on ", mark(item.hosts.join(", "))),
      !item.hosts.length && item.suite.host && el("span", {}, `Recorded on ${item.suite.host}`),
      item.cell && el("span", {}, `Cell: ${item.cell.name}`),
      caseLink(item, { class: "permalink" }, "Link to this case"),
    ),
  ];
  return el("div", { class: "case-details" }, parts);
}

/** Scrolls each log to the first search match, or else to its end, where errors usually are. */
function scrollExcerpts(entry) {
  for (const excerpt of entry.querySelectorAll(".excerpt")) {
    const found = excerpt.querySelector("mark");
    excerpt.scrollTop = found ? found.offsetTop - excerpt.clientHeight / 2 : excerpt.scrollHeight;
  }
}

/** `siblings` are the cases that the entry stands for, and include `item`. */
function caseEntry(item, siblings, mark, open) {
  const badge = (text) => el("span", { class: "badge" }, text);
  const tone = item.flaky && !isBad(item) ? "flaky" : item.outcome;
  const summary = el(
    "summary",
    {},
    el("span", { class: "outcome signed" }, OUTCOMES[item.outcome]),
    el(
      "span",
      { class: "title" },
      el("span", { class: "name" }, mark(item.name)),
      siblings.length > 1 && badge(`same in ${counted(siblings.length, "case")}`),
      item.group?.rank === "wrapper" && badge("its report has failures"),
      item.infrastructure && badge("infrastructure"),
      item.flaky && badge("flaky"),
      item.attempts > 1 && badge(`${item.attempts} attempts`),
      item.knownFailure && badge(nowPasses(item) ? "listed as a known failure" : "known failure"),
      item.metricChanges && verdictCounts(item.metricChanges.rows).map(badge),
      item.history && historyStrip(item.history),
    ),
    el("span", { class: "quiet" }, mark(item.suite.name)),
    el("span", { class: "duration quiet" }, item.duration > 0 && formatDuration(item.duration)),
    item.reason && el("span", { class: "hint quiet" }, mark(item.reason)),
  );
  const entry = lazyDetails(
    { class: `case ${tone}` },
    summary,
    () => caseDetails(item, siblings, mark),
    open,
  );
  entry.addEventListener("toggle", () => entry.open && scrollExcerpts(entry));
  return entry;
}
