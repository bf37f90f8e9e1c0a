/* Reading and zooming a chart by finger or keyboard. uPlot itself listens only to the mouse. */
"use strict";

const DRAG_PIXELS = 8;

// A tap reads a value, and a sideways drag zooms. Dragging up or down scrolls the page, as it does elsewhere.
function followTouches(u) {
  let from = null;
  const place = ({ clientX, clientY }) => {
    const box = u.over.getBoundingClientRect();
    return { left: Math.max(0, Math.min(box.width, clientX - box.left)), top: clientY - box.top };
  };
  const span = (to) => ({ left: Math.min(from, to), width: Math.abs(to - from), top: 0, height: u.over.clientHeight });
  const on = (type, act) => u.over.addEventListener(type, (event) => event.pointerType === "touch" && event.isPrimary && act(place(event)));
  const forget = () => {
    from = null;
    u.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
  };
  on("pointerdown", (at) => (from = at.left));
  on("pointermove", (at) => from !== null && u.setSelect(span(at.left), false));
  on("pointercancel", forget);
  on("pointerup", (at) => {
    if (from === null) return;
    if (Math.abs(at.left - from) >= DRAG_PIXELS) u.setSelect(span(at.left));
    else u.setCursor(at);
    forget();
  });
}

// Arrows move the cursor, + and - zoom around it, and 0 or Escape goes back. `rows` is for up and down.
function followKeys(chart, u, kind, rows) {
  let [across, row] = [0.5, 0];
  const read = () => {
    const { clientWidth, clientHeight } = u.over;
    u.setCursor({ left: across * clientWidth, top: ((row + 0.5) / rows) * clientHeight });
  };
  const zoomBy = (factor) => {
    const [min, max] = view[kind];
    const middle = min + across * (max - min);
    zoom(kind, middle - (middle - min) * factor, middle + (max - middle) * factor);
  };
  // At an edge, the view moves on instead of the cursor.
  const move = (share) => {
    const [min, max] = view[kind];
    const beyond = across + share - (across = Math.max(0, Math.min(1, across + share)));
    if (Math.abs(beyond) > 1e-9) zoom(kind, min + beyond * (max - min), max + beyond * (max - min));
  };
  chart.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const act = {
      ArrowLeft: () => move(-0.01 * stride),
      ArrowRight: () => move(0.01 * stride),
      ArrowUp: rows > 1 && (() => (row = Math.max(0, row - stride))),
      ArrowDown: rows > 1 && (() => (row = Math.min(rows - 1, row + stride))),
      Home: () => (across = 0),
      End: () => (across = 1),
      "+": () => zoomBy(0.5),
      "=": () => zoomBy(0.5),
      "-": () => zoomBy(2),
      0: () => zoomOut(kind),
      Escape: () => zoomOut(kind),
    }[event.key];
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act();
    queueMicrotask(read); // after uPlot has taken the new scale
  });
  chart.addEventListener("blur", () => u.setCursor({ left: -10, top: -10 }));
}
