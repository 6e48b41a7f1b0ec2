// Each case has a link, report.html#suite=SUITE&case=NAME, which also holds in the next run.

function caseLink(item, attributes, ...children) {
  const href = `#${new URLSearchParams({ suite: item.suite.name, case: item.name })}`;
  return el("a", { href, ...attributes }, children);
}

function followLinks({ cases }, list) {
  const follow = (hash) => {
    const wanted = new URLSearchParams(hash.slice(1));
    byId("no-case").hidden = true;
    if (!wanted.has("case")) return;
    const [suite, name] = [wanted.get("suite"), wanted.get("case")];
    const item = cases.find((one) => one.name === name && one.suite.name === suite);
    if (item) return list.reveal(item, { inItsSuite: false });
    byId("no-case").hidden = false;
    byId("no-case").textContent = `This page has no case "${name}" in the suite "${suite}".`;
  };
  addEventListener("hashchange", () => follow(location.hash));
  // A link to where the page already is changes no hash.
  byId("list").addEventListener("click", ({ target }) => {
    if (target.closest("a")?.href === location.href) follow(location.hash);
  });
  follow(location.hash);
}
