// Formats numbers, durations, sizes and times.

const WHOLE = new Intl.NumberFormat("en-US");
const ROUNDED = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 6 });
const COMPACT = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

const formatCount = (count) => WHOLE.format(count);
const formatValue = (value) => ROUNDED.format(value);
const formatTick = (value) => (Math.abs(value) < 1e5 ? ROUNDED : COMPACT).format(value);
const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatDuration(seconds) {
  if (seconds < 60) return `${Number(seconds.toPrecision(3))} s`;
  const whole = Math.round(seconds);
  const [large, small, largeUnit, smallUnit] =
    whole < 3600
      ? [Math.floor(whole / 60), whole % 60, "min", "s"]
      : [Math.floor(whole / 3600), Math.floor((whole % 3600) / 60), "h", "min"];
  return small ? `${large} ${largeUnit} ${small} ${smallUnit}` : `${large} ${largeUnit}`;
}

/** Never rounds: 4096 is "4K", and 4100 stays "4,100". */
function formatSize(bytes) {
  let power = 0;
  while (bytes >= 1024 && bytes % 1024 === 0 && power < 4) {
    bytes /= 1024;
    power += 1;
  }
  return formatCount(bytes) + ["", "K", "M", "G", "T"][power];
}

function formatInstant(seconds) {
  const date = new Date(seconds * 1000);
  return isNaN(date)
    ? "an unknown time"
    : `${date.toISOString().slice(0, 19).replace("T", " ")} UTC`;
}
