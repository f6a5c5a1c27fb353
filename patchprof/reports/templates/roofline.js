{
  const plot = byId("roofline"), LEFT = 58, RIGHT = 545, TOP = 12, BOTTOM = 300, MOST_DOTS = 400;
  const [peak, bandwidth] = data.peaks || [];
  const roof = (intensity) => Math.min(peak, intensity * bandwidth);
  const own = (key, row) => childrenOf(row).reduce((rest, child) => rest - column(key)[child], column(key)[row]);

  function dots() {
    return [...data.name.keys()]
      .map((row) => {
        const flops = own("flops", row), x = flops / own("moved", row);
        // Without a time, a dot sits on the roof. With neither, its height is its FLOPs.
        return {row, flops, x, y: data.timed ? flops / own("seconds", row) : peak ? roof(x) : flops};
      })
      .filter(({x, y}) => x > 0 && y > 0 && isFinite(x) && isFinite(y))
      .sort((a, b) => b.flops - a.flops)
      .slice(0, MOST_DOTS);
  }

  function logAxis(values, from, to) {
    const low = Math.floor(Math.log10(Math.min(...values) / 1.3)), high = Math.ceil(Math.log10(Math.max(...values) * 1.3));
    const ticks = Array.from({length: high - low + 1}, (_, step) => 10 ** (low + step));
    return {ticks, at: (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low)};
  }

  function draw() {
    plot.replaceChildren();
    const points = dots();
    if (!points.length) return element("text", plot, "No arithmetic was counted.", {x: LEFT, y: 40});
    const x = logAxis([...points.map((p) => p.x), ...(peak ? [peak / bandwidth] : [])], LEFT, RIGHT);
    const y = logAxis([...points.map((p) => p.y), ...(peak ? [peak, roof(x.ticks[0])] : [])], BOTTOM, TOP);
    for (const tick of x.ticks) {
      element("line", plot, "", {x1: x.at(tick), x2: x.at(tick), y1: TOP, y2: BOTTOM});
      element("text", plot, amount(tick), {x: x.at(tick), y: BOTTOM + 15, "text-anchor": "middle"});
    }
    for (const tick of y.ticks) {
      element("line", plot, "", {x1: LEFT, x2: RIGHT, y1: y.at(tick), y2: y.at(tick)});
      element("text", plot, amount(tick), {x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end"});
    }
    const height = data.timed ? "FLOP/s measured" : peak ? "FLOP/s attainable" : "FLOPs";
    element("text", plot, "FLOPs a byte moved", {x: (LEFT + RIGHT) / 2, y: 334, "text-anchor": "middle"});
    element("text", plot, height, {transform: "translate(10 156) rotate(-90)", "text-anchor": "middle"});
    if (peak) {
      const corners = [x.ticks[0], peak / bandwidth, x.ticks.at(-1)];
      element("polyline", plot, "", {points: corners.map((i) => x.at(i) + "," + y.at(roof(i))).join(" ")});
    }
    for (const point of points) {
      const bound = !peak ? "" : point.x < peak / bandwidth ? "memory" : "compute";
      const radius = 3 + 7 * Math.sqrt(point.flops / points[0].flops);
      const dot = element("circle", plot, "", {cx: x.at(point.x), cy: y.at(point.y), r: radius, class: bound});
      element("title", dot, `${nameOf(point.row)}: ${amount(point.flops)} FLOPs, ${amount(point.x)} a byte` + (bound && `, ${bound}-bound`));
    }
  }
  drawNowAndOn(draw, "phase");
}
