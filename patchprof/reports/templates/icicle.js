{
  const chart = byId("icicle"), ROW_HEIGHT = 26, MOST_LEVELS = 12, NARROWEST = 0.002;
  const top = childrenOf(ALL).length === 1 ? 0 : ALL;
  const boxes = new Map();
  let zoomed = top;

  const types = [...new Set(data.type)];
  const hueOf = (row) => (210 + 137.5 * (types.indexOf(data.type[row]) + 1)) % 360; // the golden angle keeps them apart
  const valueOf = (row) => (row === ALL ? total(byId("metric").value) : column(byId("metric").value)[row]);
  const describe = (row) =>
    `${nameOf(row)}${data.type[row] ? ` (${data.type[row]})` : ""}: ` +
    `${FORMATS[byId("metric").value](valueOf(row))}, ${percent(valueOf(row), valueOf(ALL))}`;

  function box(row, level, left, width) {
    const text = width * chart.clientWidth > 24 ? (row === zoomed ? nameOf(row) : labelOf(row)) : "";
    const made = element("button", chart, text, {title: describe(row), "aria-label": describe(row), tabindex: -1});
    made.style.cssText = `top:${level * ROW_HEIGHT}px;left:${100 * left}%;width:${100 * width}%;--hue:${hueOf(row)}`;
    Object.assign(made, {row, level});
    boxes.set(row, made);
    return made;
  }

  function draw() {
    chart.replaceChildren();
    boxes.clear();
    let level = 0;
    if (zoomed !== top) box(data.parent[zoomed], level++, 0, 1).className = "above";
    for (let spans = [[zoomed, 0, 1]]; spans.length && level < MOST_LEVELS; level++) {
      spans.forEach(([row, left, width]) => box(row, level, left, width));
      spans = spans.flatMap(([row, left, width]) => {
        // Tied weights and parallel threads can make the children's sum the larger.
        const whole = Math.max(valueOf(row), childrenOf(row).reduce((sum, child) => sum + valueOf(child), 0));
        return childrenOf(row)
          .map((child) => {
            const part = whole ? (width * valueOf(child)) / whole : 0;
            left += part;
            return [child, left - part, part];
          })
          .filter((span) => span[2] >= NARROWEST);
      });
    }
    chart.style.height = level * ROW_HEIGHT + "px";
    boxes.get(zoomed).tabIndex = 0;
  }

  function zoom(row) {
    zoomed = row;
    draw();
    boxes.get(row).focus();
  }

  const readOut = ({target}) => target.title && (byId("readout").textContent = target.title);
  chart.addEventListener("mouseover", readOut);
  chart.addEventListener("focusin", readOut);
  chart.addEventListener("click", ({target}) => target.title && zoom(target.row));
  chart.addEventListener("keydown", (event) => {
    const here = event.target;
    const beside = (other) => (other?.level === here.level ? other : here);
    const next = {
      ArrowLeft: beside(here.previousSibling),
      ArrowRight: beside(here.nextSibling),
      ArrowUp: boxes.get(data.parent[here.row]) || here,
      ArrowDown: childrenOf(here.row).map((child) => boxes.get(child)).find(Boolean) || here,
    }[event.key];
    if (next) {
      event.preventDefault();
      next.focus();
    } else if (event.key === "Escape" && zoomed !== top) {
      zoom(data.parent[zoomed]);
    }
  });
  drawNowAndOn(draw, "metric", "phase");
}
