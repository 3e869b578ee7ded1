// Draws the charts over time, on which a drag selects a range.

const BUCKETS = 60, WIDTH = 640, HEIGHT = 58, LEFT = 42, RIGHT = WIDTH - 4;
const percentile = (share, value) => list => list.map(value).filter(isFinite).sort((a, b) => a - b).find((_, i, all) => i + 1 >= share * all.length);
const ratio = (part, whole = () => 1) => list => sum(list, part) / sum(list, whole);
const percent = (part, whole) => ratio(r => 100 * part(r), whole);
const ttft = r => r.ttft_ms || NaN;
const itl = r => r.decode_ms * r.choices / (r.generated_tokens - r.choices);
const rate = counts => (list, seconds) => list.filter(counts).length / seconds;
const describe = change => `${change.setting}${change.model && " of " + change.model}: ${change.before && change.before + " → "}${change.after}`;
const CHARTS = {
  "Time to first token, ms": {p50: percentile(.5, ttft), p95: percentile(.95, ttft)},
  "Between tokens, ms": {p50: percentile(.5, itl), p95: percentile(.95, itl)},
  "Requests a second": {all: rate(() => true), refused: rate(r => r.outcome == "refused"), failed: rate(r => r.outcome == "failed")},
  "Tokens in a request": {prompt: ratio(r => r.prompt_tokens), generated: ratio(r => r.generated_tokens)},
  "Memory, %": {
    "prefix hits": percent(r => r.restored_tokens, r => r.prompt_tokens),
    "KV in use": percent(r => r.kv_usage),
    "time paging": percent(r => r.paging_ms, r => (r.image_ms ?? 0) + r.prefill_ms + r.decode_ms),
  },
  "Drafts, %": {
    accepted: percent(r => r.accepted_tokens, r => r.drafted_tokens),
    "of all tokens": percent(r => r.accepted_tokens, r => r.generated_tokens),
  },
};

// The times at the two ends of the axis, and where a drag began.
let axis = null;
let dragStart = null;

function drawChart(name, lines, marks) {
  const top = name.endsWith("%") ? 100 : Math.max(1e-9, ...lines.flat().map(([, value]) => value));
  const y = value => HEIGHT - 3 - value / top * (HEIGHT - 8);
  const drawn = lines.flatMap((points, i) => [
    make("polyline", {points: points.map(([x, value]) => [x, y(value)]).join(" "), fill: "none", stroke: `var(--${i})`}),
    ...points.map(([x, value]) => make("circle", {cx: x, cy: y(value), r: 1.8, fill: `var(--${i})`}, make("title", {}, short(value)))),
  ]);
  const mark = ([x, change]) =>
    make("line", {class: "change", x1: x, x2: x, y2: HEIGHT, stroke: "currentColor", "stroke-dasharray": "3 3"}, make("title", {}, describe(change)));
  return make("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT + 6}`, role: "img", "aria-label": name},
    make("line", {x1: LEFT, x2: WIDTH, y1: y(0), y2: y(0), stroke: "var(--faint)"}),
    make("text", {y: 10}, short(top)),
    make("text", {y: y(0)}, "0"),
    ...marks.map(mark),
    ...drawn);
}

function drawCharts({requests, changes, total}) {
  if (dragStart != null) return;
  const times = requests.map(r => Date.parse(r.received_at));
  axis = times.length ? {start: Math.min(...times), end: Math.max(...times) + 1} : null;
  if (!axis) return $("charts").replaceChildren("No request in this period.");
  const length = axis.end - axis.start;
  const buckets = Array.from({length: BUCKETS}, () => []);
  requests.forEach((r, i) => buckets[Math.floor((times[i] - axis.start) / length * BUCKETS)].push(r));
  // Each request of a sample stands for several.
  const seconds = length / BUCKETS / 1e3 * requests.length / total;
  const x = time => Math.min(LEFT + (time - axis.start) / length * (RIGHT - LEFT), WIDTH - 1);
  const marks = changes.map(change => [x(Date.parse(change.at)), change]).filter(([at]) => at >= LEFT);
  const line = value => buckets.map((list, i) => [x(axis.start + (i + .5) / BUCKETS * length), value(list, seconds)]).filter(([, y]) => isFinite(y));
  const charts = Object.entries(CHARTS).flatMap(([name, series]) => [
    make("div", {}, name, ...Object.keys(series).map(legend)),
    drawChart(name, Object.values(series).map(line), marks),
  ]);
  const tick = (anchor, i) => make("text", {x: x(axis.start + i * length / 2), y: 10, "text-anchor": anchor}, clock(axis.start + i * length / 2));
  const ticks = make("svg", {viewBox: `0 0 ${WIDTH} 14`}, ...["start", "middle", "end"].map(tick));
  $("charts").replaceChildren(...charts, ticks, make("div", {id: "selection"}));
}

// The drag's two ends, in pixels from the charts' left edge.
function dragged(event) {
  const left = $("charts").getBoundingClientRect().left;
  return [dragStart - left, event.clientX - left].sort((a, b) => a - b);
}

$("charts").onpointerdown = event => {
  if (!axis || event.button) return;
  dragStart = event.clientX;
  $("charts").setPointerCapture(event.pointerId);
};

$("charts").onpointermove = event => {
  if (dragStart == null) return;
  const [from, to] = dragged(event);
  Object.assign($("selection").style, {left: `${from}px`, width: `${to - from}px`});
};

$("charts").onpointerup = $("charts").onpointercancel = event => {
  if (dragStart == null) return;
  const [from, to] = dragged(event);
  const share = pixels => (pixels / $("charts").clientWidth * WIDTH - LEFT) / (RIGHT - LEFT);
  const time = pixels => iso(axis.start + Math.min(Math.max(share(pixels), 0), 1) * (axis.end - axis.start));
  dragStart = null;
  $("selection").style.width = 0;
  if (event.type == "pointerup" && to - from > 4) location.hash = addressWith({from: time(from), to: time(to)});
};
