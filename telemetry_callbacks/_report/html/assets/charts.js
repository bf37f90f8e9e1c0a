/* The timeline, the line charts and the heat map. */
"use strict";

const STATUS_TONES = { completed: "good", running: "line", preempted: "warn", interrupted: "warn" };

function timelineChart(box) {
  const { slice, layers } = run.timeline;
  const slices = layers[0]?.shares.length ?? 0;

  function draw({ ctx, bbox }, x, y, px) {
    for (let index = 0; index < slices; index++) {
      const [left, right] = [Math.round(x(index * slice)), Math.round(x((index + 1) * slice))];
      let below = 0;
      for (const { shares, tone } of layers) {
        if (!shares[index]) continue;
        const [bottom, top] = [y(below / 100), y(Math.min(100, (below += shares[index]) / 100))];
        ctx.fillStyle = colour(tone);
        ctx.fillRect(left, top, right - left, bottom - top + (below > shares[index] ? 0.5 : 0));
      }
    }
    ctx.font = `600 ${11.5 * px}px ${FONT}`;
    ctx.textAlign = "left";
    ctx.textBaseline = "middle";
    for (const { number, status, start, end } of run.attempts) {
      const left = Math.max(bbox.left, x(start));
      const width = Math.min(bbox.left + bbox.width, x(end)) - left;
      if (width < 0) continue;
      const tone = STATUS_TONES[status] ?? "bad";
      ctx.fillStyle = colour(tone, width > 6 * px ? 0.14 : 0.5);
      ctx.beginPath();
      ctx.roundRect(left, 0, Math.max(px, width - px), 22 * px, 5 * px);
      ctx.fill();
      const label = [`Attempt ${number} · ${status}`, `${number} · ${status}`, `${number}`]
        .find((text) => ctx.measureText(text).width + 16 * px < width);
      ctx.fillStyle = colour(tone);
      if (label) ctx.fillText(label, left + 8 * px, 11.5 * px);
    }
  }

  function describe(u, at) {
    const index = Math.min(slices - 1, Math.floor(at / slice));
    const attempt = run.attempts.find(({ start, end }) => start <= at && at <= end);
    const present = layers.filter(({ shares }) => shares[index]).sort((a, b) => b.shares[index] - a.shares[index]);
    return {
      title: `${elapsed(index * slice)} to ${elapsed((index + 1) * slice)}${attempt ? ` · attempt ${attempt.number}` : ""}`,
      rows: present.map(({ label, shares, tone }) => [label, `${digits(shares[index] / 100, 3)}%`, tone]),
    };
  }

  const yAxis = { splits: () => [0, 50, 100], values: (u, ticks) => ticks.map((tick) => `${tick}%`) };
  makePlot(box, { kind: "time", y: { range: () => [0, 100] }, yAxis, top: 30, draw, describe });
}

// The stretches of steps that restarts threw away, joined where they overlap.
function lostRanges() {
  const ranges = run.attempts
    .filter(({ keptUntil, lastStep }) => keptUntil !== null && lastStep > keptUntil)
    .map(({ keptUntil, firstStep, lastStep }) => [Math.max(keptUntil, firstStep), lastStep])
    .sort((a, b) => a[0] - b[0]);
  const joined = [];
  for (const range of ranges) {
    const last = joined.at(-1);
    if (last && range[0] < last[1]) last[1] = Math.max(last[1], range[1]);
    else joined.push(range);
  }
  return joined;
}

// A line's points in unbroken runs. `partOf` tells which stretch of the axis a point is in.
function strokes(line, partOf) {
  const found = [];
  let last = null;
  line.x.forEach((x, i) => {
    const point = line.mean[i] === null ? null
      : { x, mean: line.mean[i], low: line.low?.[i] ?? line.mean[i], high: line.high?.[i] ?? line.mean[i], part: partOf(x) };
    if (point && last?.part !== point.part) found.push([]);
    if (point) found.at(-1).push(point);
    last = point;
  });
  return found;
}

// The points between two places on the axis, with those where the line crosses them.
function visiblePart(points, min, max) {
  const crossings = [min, max].flatMap((x) => {
    const after = points.findIndex((point) => point.x >= x);
    if (after < 1) return [];
    const [a, b] = [points[after - 1], points[after]];
    const mean = a.mean + ((b.mean - a.mean) * (x - a.x)) / (b.x - a.x);
    return Number.isFinite(mean) ? [{ x, mean, low: mean, high: mean }] : [];
  });
  return [...points.filter(({ x }) => x >= min && x <= max), ...crossings];
}

// Lost steps are hatched as well as tinted, so that they differ from a slowdown in more than colour.
function hatch(ctx, left, top, width, height, px) {
  ctx.save();
  ctx.beginPath();
  ctx.rect(left, top, width, height);
  ctx.clip();
  ctx.fillStyle = colour("lost", 0.05);
  ctx.fill();
  ctx.beginPath();
  for (let at = left - height; at < left + width; at += 8 * px) {
    ctx.moveTo(at, top + height);
    ctx.lineTo(at + height, top);
  }
  ctx.strokeStyle = colour("lost", 0.3);
  ctx.lineWidth = px;
  ctx.stroke();
  ctx.restore();
}

function triangle(ctx, x, base, height, px) {
  ctx.beginPath();
  for (const [dx, dy] of [[-4 * px, 0], [4 * px, 0], [0, height]]) ctx.lineTo(x + dx, base + dy);
  ctx.fill();
}

function lineChart(box, chart, lost) {
  const bySteps = chart.axis === "step";
  const marks = JSON.parse(box.dataset.marks);
  const attemptAt = (x) => run.attempts.findLastIndex(({ start }) => start <= x);
  const lines = [
    chart.lost && { tone: "lost", label: "Lost to a restart", ...chart.lost, runs: strokes(chart.lost, (x) => lost.findIndex(([, end]) => x <= end)) },
    chart.kept && { tone: "line", label: chart.lost ? "Kept" : "Value", ...chart.kept, runs: strokes(chart.kept, bySteps ? () => 0 : attemptAt) },
  ].filter(Boolean);
  const points = lines.flatMap(({ runs }) => runs.flat());
  const extent = (some) => some.reduce(([a, b], { low, high }) => [Math.min(a, low), Math.max(b, high)], [Infinity, -Infinity]);

  // One spike would flatten the rest. A time runs off the top, with a label; other values go logarithmic.
  const clipped = bySteps && chart.unit === "seconds";
  const [least, most] = extent(points);
  const median = points.map(({ mean }) => mean).sort((a, b) => a - b)[points.length >> 1];
  const logarithmic = bySteps && !clipped && least > 0 && most > 12 * median;

  function range() {
    const within = lines.flatMap(({ runs }) => runs.flatMap((some) => visiblePart(some, ...view[chart.axis])));
    const inView = within.length ? within : points;
    const [low, high] = points.length ? extent(inView) : [0, 1];
    if (logarithmic) return [low / 1.25, high * 1.25];
    if (chart.unit === "percent") return [0, Math.max(100, high)];
    const usual = inView.map((point) => point.high).sort((a, b) => a - b)[Math.floor((inView.length - 1) * 0.9)];
    if (clipped && usual > 0 && high > 3 * usual) return [0, 2 * usual];
    if (!bySteps || clipped) return [Math.min(0, low), high * 1.1 || 1];
    const margin = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
    return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  }

  function logTicks(u, index, low, high) {
    const all = decades(Math.floor(Math.log10(low)), Math.ceil(Math.log10(high)) + 1);
    const room = u.bbox.height / uPlot.pxRatio / 22;
    const within = (ticks) => ticks.filter((tick) => tick >= low && tick <= high);
    if (within(all).length < 2) return [low * 1.25, high / 1.25].map((tick) => Number(tick.toPrecision(3)));
    if (within(all).length <= room) return within(all);
    const tens = within(all.filter((_, i) => i % 3 === 0));
    return tens.filter((_, i) => i % Math.ceil(tens.length / room) === 0);
  }

  function drawRestarts({ ctx, bbox }, x, px) {
    for (const [first, last] of bySteps ? lost : []) {
      const [left, right] = [Math.max(bbox.left, x(first)), Math.min(bbox.left + bbox.width, x(last))];
      if (right > left) hatch(ctx, left, bbox.top, right - left, bbox.height, px);
    }
    const resumes = run.attempts.slice(1).map(({ firstStep, start }) => (bySteps ? firstStep : start));
    ctx.strokeStyle = colour("muted", resumes.length > 30 ? 0.3 : 0.8);
    ctx.lineWidth = px;
    ctx.setLineDash([3 * px, 3 * px]);
    ctx.beginPath();
    for (const at of new Set(resumes.filter((mark) => mark !== null).map((mark) => Math.round(x(mark)) + 0.5))) {
      ctx.moveTo(at, bbox.top);
      ctx.lineTo(at, bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.setLineDash([]);
  }

  function drawRun(ctx, some, tone, x, y, px) {
    const trace = (part, key) => part.forEach((point) => ctx.lineTo(x(point.x), y(point[key])));
    if (some.some(({ low, high }) => low < high)) {
      ctx.beginPath();
      trace(some, "high");
      trace([...some].reverse(), "low");
      ctx.fillStyle = colour(tone, 0.16);
      ctx.fill();
      // Outlined, since a spike is too thin to fill.
      ctx.strokeStyle = colour(tone, 0.4);
      ctx.lineWidth = px;
      ctx.stroke();
    }
    ctx.beginPath();
    trace(some, "mean");
    ctx.strokeStyle = ctx.fillStyle = colour(tone);
    ctx.lineWidth = 1.5 * px;
    ctx.stroke();
    const span = x(some.at(-1).x) - x(some[0].x);
    for (const point of span < 4 * px || span / some.length > 24 * px ? some : []) {
      ctx.beginPath();
      ctx.arc(x(point.x), y(point.mean), 2.5 * px, 0, 2 * Math.PI);
      ctx.fill();
    }
  }

  function drawOverflow({ ctx, bbox, scales }, x, px) {
    const over = points.filter((point) => point.high > scales.y.max && point.x >= scales.x.min && point.x <= scales.x.max);
    const taken = [];
    ctx.font = `600 ${11 * px}px ${FONT}`;
    ctx.textAlign = "left";
    ctx.textBaseline = "bottom";
    ctx.fillStyle = colour("line");
    for (const point of over.sort((a, b) => b.high - a.high)) {
      const text = quantity(point.high, chart.unit, 3);
      const width = ctx.measureText(text).width;
      const left = Math.max(bbox.left, Math.min(x(point.x) - width / 2, bbox.left + bbox.width - width));
      triangle(ctx, x(point.x), bbox.top, -5 * px, px);
      if (taken.some(([from, to]) => left < to && from < left + width)) continue;
      taken.push([left - 8 * px, left + width + 8 * px]);
      ctx.fillText(text, left, bbox.top - 7 * px);
    }
  }

  function draw(u, x, y, px) {
    const { ctx, bbox } = u;
    ctx.fillStyle = colour(marks.tone, 0.13);
    marks.from.forEach((from, i) => {
      const [left, right] = [x(from ?? run.steps[0]), x(marks.to[i] ?? run.steps[1])];
      ctx.fillRect(left, bbox.top, right - left, bbox.height);
    });
    drawRestarts(u, x, px);
    ctx.fillStyle = colour("data");
    for (const at of marks.spikes) triangle(ctx, x(at), bbox.top - 8 * px, 8 * px, px);
    ctx.fillStyle = colour("bad");
    for (const at of lines.flatMap(({ nonFinite }) => nonFinite)) triangle(ctx, x(at), bbox.top - 8 * px, 8 * px, px);
    drawOverflow(u, x, px);
    ctx.beginPath();
    ctx.rect(0, bbox.top, ctx.canvas.width, bbox.height + px);
    ctx.clip();
    ctx.lineJoin = "round";
    for (const { runs, tone } of lines) for (const some of runs) drawRun(ctx, some, tone, x, y, px);
  }

  function describe(u, at) {
    const distance = (x) => Math.abs(u.valToPos(x, "x") - u.valToPos(at, "x"));
    // A spike is a pixel wide, so within a few the highest point wins.
    const better = (line, i, best) => (line.high && Math.max(distance(line.x[i]), distance(line.x[best])) < 4
      ? line.high[i] > line.high[best] : distance(line.x[i]) < distance(line.x[best]));
    const nearest = (line) => line.x.reduce((best, x, i) => (better(line, i, best) ? i : best), 0);
    const hits = lines.map((line) => ({ line, i: nearest(line) })).map((hit) => ({ ...hit, x: hit.line.x[hit.i] }));
    const closest = hits.reduce((a, b) => (distance(b.x) <= distance(a.x) ? b : a)).x;
    const rows = hits.filter(({ x }) => distance(x) <= distance(closest) + 4).reverse().flatMap(({ line, i }) => {
      const spell = (value) => (value === null ? "NaN or infinite" : quantity(value, chart.unit));
      const spread = line.low?.[i] < line.high?.[i];
      const label = spread && line.label === "Value" ? "Mean" : line.label;
      return [[label, spell(line.mean[i]), line.tone], ...(spread ? [["Range", `${spell(line.low[i])} to ${spell(line.high[i])}`]] : [])];
    });
    const spike = marks.spikes.find((step) => distance(step) <= 4);
    if (spike !== undefined) rows.push(["Loss spike", `step ${whole(spike)}`, "data"]);
    const thinned = lines.some((line) => line.high);
    return { title: bySteps ? `${thinned ? "Around step" : "Step"} ${whole(closest)}` : elapsed(closest), rows };
  }

  const yAxis = { values: (u, ticks) => ticks.map((tick) => quantity(tick, chart.unit)), filter: (u, ticks) => ticks };
  if (logarithmic) yAxis.splits = logTicks;
  if (chart.unit.startsWith("bytes")) Object.assign(yAxis, { size: 72, incrs: Array.from({ length: 52 }, (_, power) => 2 ** power) });
  makePlot(box, { kind: chart.axis, y: { distr: logarithmic ? 3 : 1, range }, yAxis, top: clipped ? 22 : 10, draw, describe });
}

function heatChart(box) {
  const { ranks, group, steps, views, hosts } = run.heat;
  const rows = Math.ceil(ranks / group);
  let shown, top;

  function choose(index) {
    shown = views[index];
    // At least 20%, so that noise stays pale, and at most 50%, so that a stall does not hide a steady lag.
    const peak = shown.cells.flat().reduce((a, b) => Math.max(a, b), 0);
    top = Math.min(500, Math.max(200, Math.round(peak / 50) * 50));
    byId("heat-top").textContent = `${top / 10}%${peak > top ? "+" : ""}`;
  }

  function draw({ ctx, bbox }, x, y, px) {
    const gap = bbox.height / rows >= 8 * px ? px : 0;
    // Where a restart repeats steps, the later attempt is painted over the earlier.
    steps.forEach(([start, end], index) => {
      const [left, right] = [Math.round(x(start)), Math.round(x(end))];
      shown.cells[index].forEach((cell, row) => {
        if (cell === null) return;
        const [upper, lower] = [Math.round(y(row * group - 0.5)), Math.round(y(Math.min(ranks, (row + 1) * group) - 0.5))];
        for (const fill of cell ? [colour("inset"), colour("heat", Math.min(1, cell / top))] : [colour("inset")]) {
          ctx.fillStyle = fill;
          ctx.fillRect(left, upper, Math.max(1, right - left), Math.max(1, lower - upper - gap));
        }
      });
    });
  }

  function describe(u, at, position) {
    const index = steps.findLastIndex(([start, end]) => start <= at && at <= end);
    const pointed = Math.floor((position + 0.5) / group);
    const cells = shown.cells[index] ?? [];
    // A thin row is hard to hit, so a worse neighbour wins.
    const near = rows > 48 ? [pointed, pointed - 1, pointed + 1] : [pointed];
    const row = near.reduce((a, b) => (cells[b] > cells[a] ? b : a));
    if ((cells[row] ?? null) === null) return null;
    const rank = group === 1 ? row : shown.slowest[index][row];
    const who = rank === undefined ? `Ranks ${row * group} to ${Math.min(ranks, (row + 1) * group) - 1}` : `Rank ${rank}`;
    return {
      title: hosts[rank] ? `${who} · ${hosts[rank]}` : who,
      rows: [["Above the middle rank", `${cells[row] / 10}%`, "heat"], ["Steps", steps[index].map(whole).join(" to ")]],
    };
  }

  choose(0);
  box.style.height = `${Math.min(384, Math.max(rows * 14, Math.min(rows * 28, 168))) + 36}px`;
  const yAxis = {
    incrs: Array.from({ length: 21 }, (_, power) => 2 ** power),
    space: 20,
    grid: { show: false },
    values: (u, ticks) => ticks.map((tick) => (tick ? String(tick) : "rank 0")),
  };
  const u = makePlot(box, { kind: "step", y: { dir: -1, range: () => [-0.5, ranks - 0.5] }, yAxis, rows, draw, describe });
  const buttons = [...document.querySelectorAll("#heat-views button")];
  buttons.forEach((button, index) => button.addEventListener("click", () => {
    for (const other of buttons) other.setAttribute("aria-pressed", other === button);
    choose(index);
    u.redraw(false);
  }));
}

if (run.timeline) {
  timelineChart(byId("timeline-chart"));
  const lost = lostRanges();
  for (const box of document.querySelectorAll("[data-line]")) lineChart(box, run.lines[box.dataset.line], lost);
  if (run.heat) heatChart(byId("heat-chart"));
}
