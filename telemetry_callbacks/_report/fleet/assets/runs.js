/* Makes the rows of the table of runs, filters them, and sorts any table. The address holds all of that state. */

const runsTable = document.querySelector("#runs table");
const PAGE_SIZE = Number(byId("show-more").dataset.step);
const FEW_LABELS = 4;
const NEEDS_ATTENTION = "attention";
const collator = new Intl.Collator(undefined, { numeric: true });
const count = (value) => value.toLocaleString("en");
let runs = [];

// The state is search, status, pick (such as "host" or "label/team") with its value, limit, by, and for each
// table, by its section, the column that it is sorted by. A leading "-" means descending.
const state = () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

function change(values) {
  const next = state();
  for (const [name, value] of Object.entries(values)) value === null ? next.delete(name) : next.set(name, value);
  history.replaceState(null, "", `#${next}`);
  show();
}

const refilter = (values) => change({ limit: null, ...values });

function hours(seconds) {
  const amount = seconds / 3600;
  const digits = amount >= 100 || !amount ? 0 : amount >= 1 ? 1 : amount >= 0.1 ? 2 : 4;
  return amount.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

function withData(made, data) {
  Object.assign(made.dataset, data);
  return made;
}

function labelsOf(run, most) {
  const chips = run.labelNames.slice(0, most).map((name, index) =>
    withData(element("button", { type: "button" }, `${name} `, element("b", {}, run.labels[index])), { pick: `label/${name}`, value: run.labels[index] }));
  const list = element("div", { className: "labels" }, ...chips);
  if (run.labels.length > most) {
    const more = list.appendChild(element("button", { type: "button", className: "pick" }, `${count(run.labels.length - most)} more`));
    more.addEventListener("click", () => {
      const all = labelsOf(run, Infinity);
      list.replaceWith(all);
      all.children[most].focus();
    });
  }
  return list;
}

function nameOf(run) {
  if (run.link) return element("a", { href: run.link }, run.name);
  if (!run.command) return element("b", {}, run.name);
  const how = element("p", {}, "This run has no page yet. To make one: ", element("code", {}, run.command));
  return element("details", {}, element("summary", {}, run.name), how);
}

function cellOf(run, heading) {
  const { column } = heading.dataset;
  const [, text, small] = run.cells[column];
  const cell = withData(element("td", { className: heading.className }), { column, title: heading.textContent.trim() });
  cell.append(column === "status" ? withData(element("span", { className: "status" }, text), { status: text }) : text);
  if (small) cell.append(element("small", {}, small));
  if (column === "goodput") {
    const parts = run.stack.map(([tone, share]) => element("i", { className: `tone-${tone}`, style: `flex-grow: ${share}` }));
    cell.append(element("div", { className: "stack", ariaHidden: "true" }, ...parts));
  }
  return cell;
}

function rowOf(run) {
  const name = withData(element("th", { scope: "row" }, nameOf(run), labelsOf(run, FEW_LABELS)), { text: run.name });
  const cells = [...runsTable.tHead.rows[0].cells].slice(1).map((heading) => cellOf(run, heading));
  return withData(element("tr", {}, name, ...cells), { state: run.cells.status[1] });
}

function matcher(now) {
  const [status, pick, value] = ["status", "pick", "value"].map((name) => now.get(name));
  const words = (now.get("search") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const isPicked = (run) =>
    pick.startsWith("label/") ? run.labels[run.labelNames.indexOf(pick.slice(6))] === value : [run.facts[pick]].flat().includes(value);
  const textOf = (run) =>
    (run.text ??= [run.name, run.cells.finding[1], ...Object.values(run.facts).flat(), ...run.labelNames.map((name, i) => `${name}:${run.labels[i]}`)]
      .join("\n").toLowerCase());
  return (run) =>
    (!status || (status === NEEDS_ATTENTION ? run.isUrgent : run.cells.status[1] === status)) &&
    (!pick || isPicked(run)) &&
    words.every((word) => textOf(run).includes(word));
}

// Marks the table's heading, and gives a comparison of items by `valueOf(item, heading)`.
function order(table, now, valueOf) {
  const headings = [...table.tHead.rows[0].cells];
  const find = (sort) => sort && headings.find(({ dataset }) => dataset.column === sort.replace(/^-/, ""));
  const sort = [now.get(table.closest("section").id), table.dataset.sort].find(find);
  for (const other of headings) other.ariaSort = null;
  if (!sort) return () => 0;
  const [heading, sign] = [find(sort), sort.startsWith("-") ? -1 : 1];
  heading.ariaSort = sign < 0 ? "descending" : "ascending";
  const compare = heading.classList.contains("n") ? (a, b) => a - b : collator.compare;
  return (first, second) => {
    const [a, b] = [valueOf(first, heading), valueOf(second, heading)];
    // What is unknown comes last in either direction.
    return (a === null) - (b === null) || sign * compare(a, b);
  };
}

function showRuns(now) {
  const byColumn = (run, { dataset }) => (dataset.column === "name" ? run.name : run.cells[dataset.column][0]);
  const matching = runs.filter(matcher(now)).sort(order(runsTable, now, byColumn));
  const limit = Math.max(PAGE_SIZE, Number(now.get("limit")) || 0);
  runsTable.tBodies[0].replaceChildren();
  for (const run of matching.slice(0, limit)) runsTable.tBodies[0].append((run.row ??= rowOf(run)));
  const [device, productive] = ["device", "productive"].map((name) => matching.reduce((total, run) => total + run[name], 0));
  const parts = [`${count(matching.length)} of ${count(runs.length)} runs`];
  if (device) parts.push(`${hours(device)} device-hours`, `${((100 * productive) / device).toFixed(1)}% goodput`);
  if (matching.length > limit) parts.push(`the first ${count(limit)} are shown`);
  byId("selection").textContent = parts.join(" · ");
  byId("show-more").hidden = matching.length <= limit;
}

const fixedTables = [...document.querySelectorAll("#groups table, #hosts table")].map((table) => ({ table, rows: [...table.tBodies[0].rows] }));

function show() {
  const now = state();
  showRuns(now);
  if (byId("search").value !== (now.get("search") ?? "")) byId("search").value = now.get("search") ?? "";
  for (const tab of byId("states").children) tab.ariaPressed = tab.dataset.state === (now.get("status") ?? "");
  byId("picked").hidden = !now.get("pick");
  byId("picked").textContent = `${now.get("pick")?.replace(/^label\//, "")}: ${now.get("value")}`;
  const tabs = [...document.querySelectorAll("#groups .tabs button")];
  const chosen = tabs.find(({ dataset }) => dataset.by === now.get("by")) ?? tabs[0];
  tabs.forEach((tab, index) => {
    tab.ariaPressed = tab === chosen;
    document.querySelectorAll("#groups .scroll")[index].hidden = tab !== chosen;
  });
  const byCell = (row, { cellIndex }) => (row.cells[cellIndex].dataset.value ?? row.cells[cellIndex].textContent.trim()) || null;
  for (const { table, rows } of fixedTables) {
    const sorted = rows.toSorted(order(table, now, byCell));
    if (sorted.some((row, index) => row !== table.tBodies[0].rows[index])) for (const row of sorted) table.tBodies[0].append(row);
  }
}

function sortBy(heading) {
  const isDescending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.classList.contains("n");
  change({ [heading.closest("section").id]: `${isDescending ? "-" : ""}${heading.dataset.column}` });
}

function showOnly(values) {
  refilter({ search: null, status: null, pick: null, value: null, ...values });
  goTo(byId("runs"));
}

// These two buttons go away when they have done their work, so the focus has to move on.
function dropPick() {
  refilter({ pick: null, value: null });
  byId("states").firstElementChild.focus();
}

function showMore() {
  const shown = runsTable.tBodies[0].rows.length;
  change({ limit: shown * 5 });
  runsTable.tBodies[0].rows[shown].querySelector("a, summary, button")?.focus();
}

byId("search").addEventListener("input", ({ target }) => refilter({ search: target.value || null }));
addEventListener("hashchange", show);
document.addEventListener("click", ({ target }) => {
  const heading = target.closest("thead th[data-column]");
  const { id, dataset } = target.closest("button") ?? { dataset: {} };
  if (heading) sortBy(heading);
  else if (id === "picked") dropPick();
  else if (id === "show-more") showMore();
  else if (id === "all-urgent") showOnly({ status: NEEDS_ATTENTION });
  else if ("state" in dataset) refilter({ status: dataset.state || null });
  else if ("by" in dataset) change({ by: dataset.by });
  else if (dataset.pick) showOnly({ pick: dataset.pick, value: dataset.value });
});

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

(async () => {
  const { textContent, type } = byId("run-data");
  const data = type === "application/json" ? JSON.parse(textContent) : await unpack(textContent);
  runs = data.runs.map((run) => Object.assign(run, { labelNames: data.labelNames[run.labelNames] }));
  show();
})();
