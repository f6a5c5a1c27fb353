{
  const plot = byId("roofline"), HEIGHT = 320, LEFT = 58, TOP = 14, BOTTOM = HEIGHT - 40;
  const CELL = 7, REACH = 30, MOST_NAMED = 4; // pixels, but for the last
  const [peak, bandwidth] = data.peaks || [];
  const roof = (intensity) => Math.min(peak, intensity * bandwidth);
  let width, circles = [];

  // Each node's own work. Without a time, it sits on the roof. With neither, its height is its FLOPs.
  function pointsOf(tree) {
    const [flops, moved, seconds] = ["roofline_flops", "bytes_moved", "seconds"].map((key) => tree.figures(key).own);
    const hasOwnTime = tree.ownTimeTest();
    const points = [], left = {"no arithmetic": 0, "no bytes moved": 0, "no time of their own": 0};
    for (const node of tree.nodes.filter((node) => flops[node] || moved[node])) {
      const lacks = [!flops[node], !moved[node], data.timedOn && !hasOwnTime(node)].findIndex(Boolean);
      if (lacks >= 0) {
        left[Object.keys(left)[lacks]] += tree.count(node);
        continue;
      }
      // A merged profile has the work of all its ranks, and the roof is that of one.
      const x = flops[node] / moved[node], y = data.timedOn ? flops[node] / data.ranks / seconds[node] : peak ? roof(x) : flops[node];
      const name = tree.fullName(node) + (tree.children(node).length ? " (self)" : "");
      const bound = boundOf((key) => tree.figures(key).own[node]);
      points.push({name, x, y, bound, flops: flops[node], count: tree.count(node)});
    }
    const omitted = Object.entries(left).filter(([, count]) => count).map(([why, count]) => `${plural(count, "module")} with ${why}`);
    return {points: points.sort((a, b) => b.flops - a.flops), omitted};
  }

  // Points that would hide each other become one dot, at the place of the one with the most FLOPs.
  function merged(points, x, y) {
    const cells = new Map();
    for (const point of points) {
      const cell = [Math.round(x.at(point.x) / CELL), Math.round(y.at(point.y) / CELL), point.bound].join();
      if (!cells.has(cell)) cells.set(cell, {...point, flops: 0, count: 0, names: []});
      const dot = cells.get(cell);
      dot.flops += point.flops;
      dot.count += point.count;
      dot.names.push(point.name);
    }
    return [...cells.values()].sort((a, b) => a.x - b.x || a.y - b.y);
  }

  function describe({names, count, flops, x, y, bound}) {
    const others = names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : "";
    const figures = [`${amount(flops)} FLOPs`, `${amount(x)} FLOPs per byte`, data.timedOn && rate("FLOP")(y), bound && `${bound}-bound`];
    return `${plural(count, "module")}: ${names.slice(0, MOST_NAMED).join(", ")}${others}. ${figures.filter(Boolean).join(", ")}.`;
  }

  function logAxis(values, from, to) {
    const low = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)) / 1.3));
    const high = Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)) * 1.3));
    const ticks = Array.from({length: high - low + 1}, (_, step) => 10 ** (low + step));
    return {ticks, at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low)};
  }

  function drawAxes(points) {
    const right = width - 18;
    const x = logAxis([...points.map((p) => p.x), ...(peak ? [peak / bandwidth] : [])], LEFT, right);
    const y = logAxis([...points.map((p) => p.y), ...(peak ? [peak, roof(x.ticks[0])] : [])], BOTTOM, TOP);
    for (const tick of x.ticks) {
      element("line", plot, "", {x1: x.at(tick), x2: x.at(tick), y1: TOP, y2: BOTTOM});
      element("text", plot, amount(tick), {x: x.at(tick), y: BOTTOM + 15, "text-anchor": "middle"});
    }
    for (const tick of y.ticks) {
      element("line", plot, "", {x1: LEFT, x2: right, y1: y.at(tick), y2: y.at(tick)});
      element("text", plot, amount(tick), {x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end"});
    }
    const height = data.timedOn ? `FLOP/s measured on ${data.timedOn}` : peak ? "FLOP/s attainable" : "FLOPs";
    element("text", plot, "arithmetic intensity (FLOPs per byte)", {x: (LEFT + right) / 2, y: HEIGHT - 6, "text-anchor": "middle"});
    element("text", plot, height, {transform: `translate(10 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle"});
    if (peak) {
      const corners = [x.ticks[0], peak / bandwidth, x.ticks.at(-1)];
      element("polyline", plot, "", {points: corners.map((i) => x.at(i) + "," + y.at(roof(i))).join(" ")});
    }
    return [x, y];
  }

  function drawDots(points) {
    const [x, y] = drawAxes(points), dots = merged(points, x, y), most = Math.max(...dots.map((dot) => dot.flops));
    return dots.map((dot, index) => {
      const place = {cx: x.at(dot.x), cy: y.at(dot.y), r: 4 + 8 * Math.sqrt(dot.flops / most)};
      const circle = element("circle", plot, "", {...place, class: dot.bound, role: "img", tabindex: index ? -1 : 0});
      element("title", circle, describe(dot));
      return Object.assign(circle, {names: dot.names});
    });
  }

  function draw() {
    const {points, omitted} = pointsOf(currentTree());
    width = plot.clientWidth;
    plot.replaceChildren();
    circles = points.length ? drawDots(points) : [];
    if (!points.length) element("text", plot, "There is nothing to plot.", {x: LEFT, y: 40});
    byId("dot").textContent = points.length ? "Choose a dot with a click, a touch, or Tab and the arrow keys." : "";
    byId("behind").hidden = true;
    byId("plotted").textContent =
      `The dots stand for ${plural(sum(points.map((point) => point.count)), "module")}, each without its children; larger ones have more FLOPs.` +
      (omitted.length ? ` Not drawn: ${omitted.join(", ")}.` : "");
  }

  function choose(circle) {
    for (const other of circles) other.classList.toggle("chosen", other === circle);
    byId("dot").textContent = circle.textContent;
    const [summary, list] = byId("behind").children;
    byId("behind").hidden = circle.names.length <= MOST_NAMED;
    summary.textContent = "List them all";
    list.replaceChildren();
    for (const name of circle.names) element("li", list, name);
  }

  // The nearest centre is taken, since a finger is wider than a dot and dots overlap.
  plot.addEventListener("click", ({clientX, clientY}) => {
    const {left, top} = plot.getBoundingClientRect();
    const distance = ({cx, cy}) => Math.hypot(left + cx.baseVal.value - clientX, top + cy.baseVal.value - clientY);
    const [nearest] = circles.filter((circle) => distance(circle) < REACH).sort((a, b) => distance(a) - distance(b));
    nearest?.focus({preventScroll: true});
  });
  plot.parentElement.addEventListener("focusin", ({target}) => circles.includes(target) && choose(target));
  plot.addEventListener("keydown", (event) => {
    const step = {ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1}[event.key];
    if (!step) return;
    event.preventDefault();
    circles[circles.indexOf(event.target) + step]?.focus();
  });
  addEventListener("resize", () => width !== plot.clientWidth && draw());
  painters.push(draw);
}
