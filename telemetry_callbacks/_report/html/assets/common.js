/* What every page has: the theme, links within the page, and tables that scroll by keyboard. */
"use strict";

const byId = (id) => document.getElementById(id);

// Makes an element. Strings among the children go in as text, so no name can become markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const THEME_KEY = "telemetry-callbacks-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// A notebook's frame has no storage, and throws when asked for it. The theme then lasts until the page closes.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function applyTheme(theme) {
  if (theme === "light" || theme === "dark") document.documentElement.dataset.theme = theme;
  dispatchEvent(new Event("themechange"));
}

applyTheme(withStorage((storage) => storage.getItem(THEME_KEY)));
prefersDark.addEventListener("change", () => applyTheme(null));
byId("theme").addEventListener("click", () => {
  const chosen = document.documentElement.dataset.theme;
  const theme = (chosen ? chosen === "dark" : prefersDark.matches) ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, theme));
  applyTheme(theme);
});

// Scrolls to a section and takes the focus along, so that Tab goes on from there.
function goTo(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  scrollTo({ top: section.getBoundingClientRect().top + scrollY - 60 });
}

// The browser is not left to follow these: in a notebook's frame it would load the notebook, and on the page
// of runs it would replace the filters that the address holds.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    goTo(byId(link.getAttribute("href").slice(1)));
  });
}

// A box is a stop for Tab only while it has something to scroll to.
const overflows = new ResizeObserver((changes) => {
  for (const box of new Set(changes.map(({ target }) => target.closest(".scroll")))) {
    if (box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight) {
      const heading = box.closest("section")?.querySelector("h2")?.textContent ?? "Table";
      Object.assign(box, { tabIndex: 0, role: "group", ariaLabel: `${heading}, a table that scrolls` });
    } else {
      for (const name of ["tabindex", "role", "aria-label"]) box.removeAttribute(name);
    }
  }
});
for (const part of document.querySelectorAll(".scroll, .scroll > table")) overflows.observe(part);
