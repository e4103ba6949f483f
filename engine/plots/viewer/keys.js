// Up and down follow the table's order, which only the browser knows. Other keys go to Python.
let presses = 0;
const view = Bokeh.index.find_one(table);
const selected = table.source.selected;
const place = () => view.data.index.indexOf(selected.indices[0]);
const paged = { ArrowRight: "PageDown", ArrowLeft: "PageUp" };
const passed = ["ArrowRight", "ArrowLeft", "PageDown", "PageUp", "c", "q", "r"];

function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    const next = view.data.index[place() + step];
    if (next !== undefined) selected.indices = [next];
  } else if (passed.includes(event.key)) {
    if (event.key === "r" && event.repeat) return;
    keys.tags = [(event.shiftKey && paged[event.key]) || event.key, ++presses];
  } else {
    return;
  }
  event.preventDefault();
  event.stopPropagation();
}

// Bokeh's own scrolling would also follow the selection after a sort, away from the top.
const reveal = () => view.grid.scrollRowIntoView(Math.max(place(), 0));
selected.properties.indices.change.connect(reveal);
reveal();
// Bokeh redraws a table only when its number of rows changes.
table.source.properties.data.change.connect(() => view.updateGrid());
document.addEventListener("keydown", press, true);
