// Scales for axes. Each has `ticks`, and `at`, which maps a value to the range from 0 to 1.

const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];

/** Returns [minimum, maximum]. Math.min(...values) would overflow the stack with many values. */
function extent(values) {
  return values.reduce(
    ([low, high], value) => [Math.min(low, value), Math.max(high, value)],
    [Infinity, -Infinity],
  );
}

function roundStep(least) {
  const magnitude = 10 ** Math.floor(Math.log10(least));
  return magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= least) ?? 10);
}

function multiples(step, first, last) {
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * step);
}

/** Always includes zero, so that a small difference looks small. */
function linearScale(values) {
  const [low, high] = extent([0, ...values]);
  const step = roundStep(high / 6 - low / 6 || 1);
  const first = Math.floor(low / step);
  const last = Math.max(Math.ceil(high / step), first + 1);
  return { ticks: multiples(step, first, last), at: (v) => (v / step - first) / (last - first) };
}

function logScale(values) {
  const [low, high] = extent(values).map(Math.log10);
  const first = Math.floor(low);
  const decades = Math.max(Math.ceil(high) - first, 1);
  const step = Math.ceil(decades / 7);
  return {
    ticks: multiples(step, 0, Math.floor(decades / step)).map((power) => 10 ** (first + power)),
    at: (value) => (Math.log10(value) - first) / decades,
  };
}

/** Powers of two. Size 0 has no logarithm, so it sits one tick left of the smallest size. */
function sizeScale(sizes) {
  const positive = sizes.filter((size) => size > 0);
  const [low, high] = extent(positive.length ? positive : [1]).map(Math.log2);
  const first = Math.floor(low);
  const doublings = Math.max(Math.ceil(high) - first, 1);
  const step = Math.ceil(doublings / 8);
  const gap = positive.length < sizes.length ? step : 0;
  const powers = multiples(step, 0, Math.floor(doublings / step)).map((n) => 2 ** (first + n));
  return {
    ticks: gap ? [0, ...powers] : powers,
    at: (size) => (size > 0 ? (Math.log2(size) - first + gap) / (doublings + gap) : 0),
  };
}

function timeScale(span) {
  const least = span / 7;
  const step = (least >= 1 && CLOCK_STEPS.find((one) => one >= least)) || roundStep(least);
  return { ticks: multiples(step, 0, Math.floor(span / step)), at: (seconds) => seconds / span };
}
