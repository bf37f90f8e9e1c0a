"use strict";
// Sorts any table by a click on a heading, and filters the table of runs.

const byId = (id) => document.getElementById(id);
const runsBody = document.querySelector("#runs tbody");
const pageSize = Number(byId("show-more").dataset.step);
const filter = { words: [], state: "", key: "", limit: pageSize };
const collator = new Intl.Collator(undefined, { numeric: true });

// Only the rows in view stay in the document, so that thousands of runs sort and filter at once.
const runs = [...runsBody.rows].map((row) => {
  const labels = [...row.querySelectorAll("[data-pick]")].map((button) => button.dataset.pick);
  const keys = [...labels, ...row.dataset.keys.split("\n")];
  const words = [row.cells[0].dataset.text, row.dataset.state, row.querySelector(".finding").textContent, ...keys];
  row.hidden = false;
  return { row, keys, text: words.join("\n").toLowerCase() };
});

function hours(seconds) {
  const amount = seconds / 3600;
  const digits = amount >= 100 || !amount ? 0 : amount >= 1 ? 1 : amount >= 0.1 ? 2 : 4;
  return amount.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

function showRuns() {
  const matching = runs.filter(
    ({ row, keys, text }) =>
      (!filter.state || row.dataset.state === filter.state) &&
      (!filter.key || keys.includes(filter.key)) &&
      filter.words.every((word) => text.includes(word)),
  );
  runsBody.replaceChildren();
  for (const { row } of matching.slice(0, filter.limit)) runsBody.append(row);
  const sum = (name) => matching.reduce((total, { row }) => total + Number(row.dataset[name]), 0);
  const [device, productive] = [sum("device"), sum("productive")];
  const parts = [`${matching.length.toLocaleString("en")} of ${runs.length.toLocaleString("en")} runs`];
  if (device) parts.push(`${hours(device)} device-hours`, `${((100 * productive) / device).toFixed(1)}% goodput`);
  if (matching.length > filter.limit) parts.push(`the first ${filter.limit.toLocaleString("en")} are shown`);
  byId("selection").textContent = parts.join(" · ");
  byId("show-more").hidden = matching.length <= filter.limit;
  byId("picked").hidden = !filter.key;
  byId("picked").textContent = filter.key.replace(":", ": ");
}

function refilter(change) {
  Object.assign(filter, { limit: pageSize }, change);
  for (const tab of byId("states").children) tab.ariaPressed = tab.dataset.state === filter.state;
  showRuns();
}

function sortBy(heading) {
  const [body] = heading.closest("table").tBodies;
  const isFigure = heading.classList.contains("n");
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : !isFigure;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const items = body === runsBody ? runs : [...body.rows].map((row) => ({ row }));
  for (const item of items) {
    const cell = item.row.cells[heading.cellIndex];
    item.value = cell.dataset.value ?? cell.dataset.text ?? cell.textContent.trim();
  }
  const compare = isFigure ? (a, b) => a - b : collator.compare;
  // What is unknown comes last in either direction.
  items.sort((a, b) => !a.value - !b.value || (ascending ? 1 : -1) * compare(a.value, b.value));
  if (body === runsBody) showRuns();
  else for (const { row } of items) body.append(row);
}

function showGrouping(chosen) {
  const tables = document.querySelectorAll("#groups .scroll");
  [...chosen.parentElement.children].forEach((tab, index) => {
    tab.ariaPressed = tab === chosen;
    tables[index].hidden = tab !== chosen;
  });
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
}

byId("search").addEventListener("input", ({ target }) => refilter({ words: target.value.toLowerCase().split(/\s+/) }));
document.addEventListener("click", ({ target }) => {
  const heading = target.closest("thead th:has(button)");
  const button = target.closest("button");
  if (heading) sortBy(heading);
  else if (!button) return;
  else if (button.id === "theme") switchTheme();
  else if (button.id === "picked") refilter({ key: "" });
  else if (button.id === "show-more") refilter({ limit: filter.limit * 5 });
  else if (button.closest("#states")) refilter({ state: button.dataset.state });
  else if (button.closest("#groups .tabs")) showGrouping(button);
  else if (button.dataset.pick) {
    byId("search").value = "";
    refilter({ key: button.dataset.pick, words: [], state: "" });
    byId("runs").scrollIntoView();
  }
});
showRuns();
