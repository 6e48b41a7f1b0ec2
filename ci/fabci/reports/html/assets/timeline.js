// The timeline, which shows when each case ran. A suite's bars are drawn as one SVG path per
// outcome, which stays fast with many cases.

const TRACK = { width: 1000, thinnest: 1.5, top: 13, bottom: 3, lane: 9, tallest: 90, reach: 5 };
const MOST_LANES = 256;

/** Gives each case the first lane that is free when it starts. */
function layOutBars(cases, start, scale) {
  const ends = [];
  const bars = [...cases]
    .sort((a, b) => a.started - b.started)
    .map((item, i) => {
      // A case may seem to start just before the last one ends, because times are rounded.
      let lane = ends.findIndex((end) => end <= item.started + 0.002);
      if (lane < 0) lane = ends.length < MOST_LANES ? ends.length : i % MOST_LANES;
      ends[lane] = item.started + item.duration;
      const left = TRACK.width * scale.at(item.started - start);
      return { item, lane, left, width: TRACK.width * scale.at(item.duration) };
    });
  return { bars, lanes: ends.length };
}

function barOutline({ item, lane, left, width }, pitch) {
  const full = Math.max(pitch * 0.8, 0.5);
  const height = item.outcome === "skipped" ? full / 3 : full;
  const top = TRACK.top + lane * pitch + (full - height) / 2;
  const drawn = Math.max(width - 0.6, TRACK.thinnest).toFixed(1);
  return `M${left.toFixed(1)} ${top.toFixed(1)}h${drawn}v${height.toFixed(1)}h-${drawn}z`;
}

/** Puts a mark above each failure and error. Cases whose marks would overlap share one. */
function failureMarks(bars) {
  const middle = (bar) => (bar.left + bar.width / 2) / TRACK.width;
  const bad = bars.filter((bar) => isBad(bar.item));
  return [...groupBy(bad, (bar) => Math.round(middle(bar) * 80)).values()].map(([bar]) => {
    const { outcome } = bar.item;
    const attributes = { class: outcome, x: percent(middle(bar)), y: TRACK.top - 2 };
    return svg("text", attributes, outcome === "failed" ? "✕" : "!");
  });
}

/** Returns the case under the pointer. If several are near, failures win, then the nearest. */
function caseAt(event, bars, pitch) {
  const box = event.currentTarget.getBoundingClientRect();
  const x = ((event.clientX - box.left) / box.width) * TRACK.width;
  const lane = Math.floor((event.clientY - box.top - TRACK.top) / pitch);
  const distance = (bar) => Math.max(bar.left - x, x - bar.left - bar.width, 0);
  const near = bars.filter(
    (bar) => (lane < 0 ? isBad(bar.item) : bar.lane === lane) && distance(bar) <= TRACK.reach,
  );
  near.sort((a, b) => isBad(b.item) - isBad(a.item) || distance(a) - distance(b));
  return near[0]?.item;
}

function timelineTrack(cases, start, scale, list) {
  const { bars, lanes } = layOutBars(cases, start, scale);
  const pitch = Math.min(TRACK.lane, TRACK.tallest / lanes);
  const height = TRACK.top + lanes * pitch + TRACK.bottom;
  const byOutcome = groupBy(bars, (bar) => bar.item.outcome);
  const paths = ["skipped", "passed", "error", "failed"]
    .filter((outcome) => byOutcome.has(outcome))
    .map((outcome) => {
      const outlines = new Set(byOutcome.get(outcome).map((bar) => barOutline(bar, pitch)));
      return svg("path", { class: outcome, d: [...outlines].join("") });
    });
  const rules = scale.ticks
    .map((tick) => percent(scale.at(tick)))
    .map((x) => svg("line", { class: "rule", x1: x, x2: x, y2: height }));
  const point = (event) => {
    const item = caseAt(event, bars, pitch);
    event.currentTarget.classList.toggle("pointing", Boolean(item));
    byId("pointed").textContent = item
      ? `${OUTCOMES[item.outcome]}: ${item.name}, ${formatDuration(item.duration)}`
      : "";
  };
  return svg(
    "svg",
    {
      class: "track",
      width: "100%",
      height,
      role: "img",
      "aria-label": `${counted(cases.length, "case")} in ${counted(lanes, "lane")}`,
      onpointermove: point,
      onpointerleave: point,
      onclick: (event) => {
        const item = caseAt(event, bars, pitch);
        if (item) list.reveal(item);
      },
    },
    rules,
    svg("line", { class: "rule", x2: "100%", y1: height, y2: height }),
    svg("svg", { viewBox: `0 0 ${TRACK.width} ${height}`, preserveAspectRatio: "none" }, paths),
    failureMarks(bars),
  );
}

function timeAxis(start, scale) {
  const ticks = scale.ticks.map((tick, i) =>
    svg(
      "text",
      { class: i % 2 ? "minor" : "", x: percent(scale.at(tick)), y: 14 },
      formatDuration(tick),
    ),
  );
  const label = svg(
    "text",
    { class: "axis-label", x: "50%", y: 32 },
    `Time since ${formatInstant(start)}`,
  );
  return svg("svg", { width: "100%", height: 38, "text-anchor": "middle" }, ticks, label);
}

function showTimeline({ cases }, list) {
  const timed = cases.filter((item) => item.started > 0);
  if (!timed.length) return;
  const startOf = (some) => extent(some.map((item) => item.started))[0];
  const everything = [...groupBy(timed, (item) => item.suite).values()]
    .map((some) => ({ suite: some[0].suite, cases: some, start: startOf(some) }))
    .sort((a, b) => a.start - b.start);

  const zoom = (tracks) => {
    draw(tracks);
    byId("tracks").querySelector("button").focus();
  };
  const draw = (tracks) => {
    const { start } = tracks[0];
    const [, end] = extent(
      tracks.flatMap((t) => t.cases.map((item) => item.started + item.duration)),
    );
    const scale = timeScale(Math.max(end - start, 0.01));
    const zoomed = tracks.length < everything.length;
    const row = (track) => [
      el(
        "button",
        { type: "button", class: "plain", onclick: () => zoom(zoomed ? everything : [track]) },
        track.suite.name,
      ),
      timelineTrack(track.cases, start, scale, list),
    ];
    setChildren(
      byId("tracks"),
      tracks.map(row),
      el(
        "div",
        {},
        zoomed && el("button", { type: "button", onclick: () => zoom(everything) }, "Whole run"),
      ),
      timeAxis(start, scale),
      el("p", { id: "pointed" }),
    );
  };
  draw(everything);
  showSection("timeline");
}
