// Searching: every word, or "quoted phrase", must occur. Case does not matter.

const MOST_MARKS = 200;

function searchTerms(query) {
  const found = query.toLowerCase().matchAll(/"([^"]+)"?|[^\s"]+/g);
  return [...found].map(([word, phrase]) => phrase ?? word);
}

function caseMatches(item, terms) {
  if (!terms.length) return true;
  item.searchable ??= [
    item.name,
    item.suite.name,
    item.reason,
    ...item.hosts,
    item.knownFailure,
    ...item.earlier.map(({ reason }) => reason),
    ...[...item.earlier, item]
      .flatMap(({ outputs }) => outputs)
      .flatMap((one) => [one.command, one.status, one.excerpt, one.backtrace]),
  ]
    .join("\n")
    .toLowerCase();
  return terms.every((term) => item.searchable.includes(term));
}

/** Returns a function that turns text into children with the terms marked. */
function highlighter(terms) {
  if (!terms.length) return (text) => text;
  const literal = (term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(`(${terms.map(literal).join("|")})`, "i");
  return (text) => {
    const parts = text.split(pattern);
    const rest = parts.splice(2 * MOST_MARKS).join("");
    return [parts.map((part, i) => (i % 2 ? el("mark", {}, part) : part)), rest];
  };
}
