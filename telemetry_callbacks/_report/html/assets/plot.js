/* What all charts share: colours, numbers, axes, zoom and the tooltip. Names only ever go in as text. */
"use strict";

const run = JSON.parse(byId("charts").textContent);
const plots = [];
const colours = new Map();
const FONT = getComputedStyle(document.body).fontFamily;

// A canvas knows no CSS variables, so an element resolves them.
function colour(name, alpha = 1) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    colours.set(name, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).join(" "));
    probe.remove();
  }
  return `rgb(${colours.get(name)} / ${alpha})`;
}

const whole = (value) => Math.round(value).toLocaleString("en-US");
const digits = (value, count) => String(Number(value.toPrecision(count)));

function number(value, count = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(count)).toExponential();
  for (const [unit, suffix] of [[1e9, "B"], [1e6, "M"], [1e3, "k"]]) {
    if (size >= unit) return digits(value / unit, count) + suffix;
  }
  return digits(value, count);
}

function quantity(value, unit, count = 4) {
  if (unit === "seconds") return value && value < 1 ? `${digits(value * 1e3, count)} ms` : `${number(value, count)} s`;
  if (unit.startsWith("bytes")) {
    const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
    const prefix = ["", "Ki", "Mi", "Gi", "Ti"][power];
    return `${digits(value / 1024 ** power, count)} ${prefix}B${unit === "bytes" ? "" : "/s"}`;
  }
  return number(value, count) + ({ percent: "%", watts: " W", celsius: " °C" }[unit] ?? "");
}

// Such as "1h 30m", with no part finer than `step` seconds calls for.
function elapsed(seconds, step = run.seconds / 2000) {
  const places = step >= 1 ? 0 : Math.min(6, Math.ceil(-Math.log10(step)));
  let rest = step >= 60 ? Math.round(seconds / 60) * 60 : Number(seconds.toFixed(places));
  const parts = [];
  for (const [size, suffix] of [[86400, "d"], [3600, "h"], [60, "m"]]) {
    if (rest >= size) parts.push(Math.floor(rest / size) + suffix);
    rest %= size;
  }
  if (rest > 1e-7) parts.push(`${Number(rest.toFixed(places))}s`);
  return parts.join(" ") || "0";
}

const decades = (from, to) => Array.from({ length: to - from }, (_, i) => [1, 2, 5].map((m) => Number(`${m}e${from + i}`))).flat();
const HORIZONTAL = {
  step: {
    limits: () => [run.steps[0], Math.max(run.steps[1], run.steps[0] + 1)],
    narrowest: 2,
    incrs: decades(0, 16),
    space: 70,
    values: (u, ticks, axis, space, step) => ticks.map((tick) => (step >= 1000 ? number(tick, 7) : whole(tick))),
  },
  time: {
    limits: () => [0, run.seconds],
    narrowest: 1e-5,
    incrs: [...decades(-6, 0), 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200,
      ...decades(0, 5).map((days) => days * 86400)],
    space: 75,
    values: (u, ticks, axis, space, step) => ticks.map((tick) => elapsed(tick, step)),
  },
};

function axis(options) {
  return {
    stroke: () => colour("muted"),
    font: `12px ${FONT}`, // whole pixels, since uPlot scales only the digits after a point
    ticks: { show: false },
    grid: { stroke: () => colour("rule", 0.8), width: 1 },
    ...options,
  };
}

const tip = byId("tip");
addEventListener("scroll", () => (tip.hidden = true));
addEventListener("pointerdown", () => (tip.hidden = true), true);

// `content` is a title and rows of [label, value, colour's name]. It is shown beside the chart's cursor.
function showTip(u, content) {
  tip.hidden = !content;
  if (!content) return;
  tip.replaceChildren(element("b", {}, content.title));
  for (const [label, value, tone] of content.rows) {
    const dot = tone && element("i", { className: "dot", style: `background: ${colour(tone)}` });
    tip.append(element("div", {}, dot, label, element("b", {}, value)));
  }
  const box = u.over.getBoundingClientRect();
  const [x, y] = [box.left + u.cursor.left, box.top + u.cursor.top];
  const left = x + 16 + tip.offsetWidth < innerWidth ? x + 16 : x - 16 - tip.offsetWidth;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(y + 14, innerHeight - tip.offsetHeight - 8))}px`;
}

// What is shown of each kind of axis. A vertical range is worked out from this, because uPlot asks for one
// before it has taken the new horizontal scale.
const view = {};
const isZoomed = (kind) => view[kind].some((end, index) => end !== HORIZONTAL[kind].limits()[index]);

// Charts along one kind of axis zoom together, and never past the run's ends.
function zoom(kind, from, to) {
  const [first, last] = HORIZONTAL[kind].limits();
  const width = Math.max(to - from, HORIZONTAL[kind].narrowest);
  const start = Math.max(first, Math.min(from, last - width));
  const [min, max] = (view[kind] = width >= last - first ? [first, last] : [start, start + width]);
  for (const plot of plots) if (plot.kind === kind) plot.u.setScale("x", { min, max });
  byId("zoom-out").hidden = !Object.keys(view).some(isZoomed);
}

const zoomOut = (kind) => zoom(kind, ...HORIZONTAL[kind].limits());
const zoomAllOut = () => Object.keys(view).forEach(zoomOut);
byId("zoom-out").addEventListener("click", zoomAllOut);
// A tap soon after a swipe only stops its momentum and makes no click, so a finger acts as it lifts. Any click
// that would follow is held back, since it would land on what takes the hidden button's place.
byId("zoom-out").addEventListener("pointerup", (event) => event.pointerType === "touch" && zoomAllOut());
byId("zoom-out").addEventListener("touchend", (event) => event.cancelable && event.preventDefault());

// uPlot gives the axes and the selection; `draw` paints inside them, and `describe` fills the tooltip.
function makePlot(chart, { kind, y, yAxis, top = 10, rows = 1, draw, describe }) {
  const { limits, narrowest, ...xAxis } = HORIZONTAL[kind];
  view[kind] ??= limits();
  const size = () => ({ width: Math.max(120, chart.clientWidth), height: chart.clientHeight });
  const paint = (u) => {
    const { ctx, bbox } = u;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left - 1, 0, bbox.width + 2 + 3 * uPlot.pxRatio, bbox.top + bbox.height + 1);
    ctx.clip();
    draw(u, (value) => u.valToPos(value, "x", true), (value) => u.valToPos(value, "y", true), uPlot.pxRatio);
    ctx.restore();
  };
  const select = (u) => {
    const [min, max] = [u.select.left, u.select.left + u.select.width].map((at) => u.posToVal(at, "x"));
    if (u.select.width > 4) zoom(kind, min, max);
    u.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
  };
  // A chart that is redrawn moves its idle cursor too, which must not hide the tooltip of another.
  let hasTip = false;
  const hover = (u) => {
    const content = u.cursor.left >= 0 && describe(u, u.posToVal(u.cursor.left, "x"), u.posToVal(u.cursor.top, "y"));
    if (content || hasTip) showTip(u, content);
    hasTip = Boolean(content);
  };
  const options = {
    ...size(),
    padding: [top, 20, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => zoomOut(kind) } },
    scales: { x: { time: false }, y },
    axes: [axis({ ...xAxis, size: 26, grid: { show: false } }), axis({ size: 62, space: 28, ...yAxis })],
    series: [{}, { paths: () => null, points: { show: false } }],
    hooks: { draw: [paint], setSelect: [select], setCursor: [hover] },
  };
  const u = new uPlot(options, [limits(), [1, 1]], chart);
  plots.push({ kind, u });
  followTouches(u);
  followKeys(chart, u, kind, rows);
  new ResizeObserver(() => size().width !== u.width && u.setSize(size())).observe(chart);
  return u;
}

addEventListener("themechange", () => {
  colours.clear();
  for (const { u } of plots) u.redraw(false, true);
});
