{
  const chart = byId("icicle"), ROW_HEIGHT = 26, MOST_LEVELS = 12, NARROWEST = 0.003, COLORS = 8;
  const MAIN_PART = 0.1, LEAST_PART = 0.01; // of a parent
  let zoomedRow; // the module that a zoom stays on, when folding changes the nodes
  let tree, top, zoomed, pointedAt, boxes, figures, chartWidth;

  // The types that matter most by any measure get the colours, so that no control changes one.
  const importance = new Map();
  for (const key of ["flops", "seconds", "memory"]) {
    const {whole} = modules.figures(key, "all");
    for (const [kind, value] of modules.byKind(key, "all")) {
      if (value) importance.set(kind, (importance.get(kind) || 0) + value / whole);
    }
  }
  const colored = [...importance.keys()].sort((a, b) => importance.get(b) - importance.get(a)).slice(0, COLORS);
  const colorOf = (kind) => (colored.includes(kind) ? `var(--type${colored.indexOf(kind)})` : "var(--other)");
  const largestFirst = (sums) => [...sums].sort((a, b) => b[1] - a[1]);

  // A box is a node, or a part of one: its "own" figure, or its children that are too "narrow" to draw.
  function valueOf({node, part, narrow}) {
    const {own, total, whole} = figures;
    if (part) return part === "own" ? own[node] : sum(narrow.map((child) => total[child]));
    return node === ALL ? whole : total[node];
  }

  function describe(box) {
    const {node, part, narrow} = box, {show, title} = MEASURES[measure()];
    let name = tree.fullName(node) + (tree.type(node) ? ` (${tree.type(node)})` : "");
    if (part) name = part === "own" ? `Only ${name} itself` : `${plural(narrow.length, "small part")} of ${name}`;
    return `${name}: ${show(valueOf(box))}, ${percent(valueOf(box), valueOf({node: ALL}))} of ${title}`;
  }

  function place(box, level) {
    const {node, part, narrow, left, width} = box, isLeaf = part ? part === "own" : !tree.children(node).length;
    const name = part ? (part === "own" ? "(self)" : `${narrow.length} more`) : node === zoomed ? tree.fullName(node) : tree.label(node);
    const made = element("button", chart, width * chartWidth > 24 ? name : "", {title: describe(box), "aria-label": describe(box), tabindex: -1});
    made.style.cssText = `top:${level * ROW_HEIGHT}px;left:${100 * left}%;width:${100 * width}%`;
    if (isLeaf && node !== ALL) made.style.background = colorOf(tree.kinds[node]);
    if (narrow) made.style.background = colorOf(largestFirst(tree.byKind(measure(), phase(), narrow))[0][0]);
    made.classList.toggle("thin", width * chartWidth < 2);
    Object.assign(made, {box, level});
    if (!part) boxes.set(node, made);
  }

  function boxesUnder({node, part, left, width}) {
    const children = part ? [] : tree.children(node).filter((child) => valueOf({node: child}));
    if (part || !tree.children(node).length || !valueOf({node})) return [];
    // Parallel threads can make the children's time the larger.
    const scale = width / Math.max(valueOf({node}), sum(children.map((child) => valueOf({node: child}))));
    // However narrow, a main part of its parent has a box: eighty slivers can be a fifth of the model.
    const isDrawn = (box) => {
      const share = box.part ? LEAST_PART : width >= NARROWEST ? MAIN_PART : Infinity;
      return valueOf(box) * scale >= Math.min(NARROWEST, share * width);
    };
    const narrow = children.filter((child) => !isDrawn({node: child}));
    const parts = [{node, part: "narrow", narrow}, ...(node === ALL ? [] : [{node, part: "own"}])];
    return [...children.map((child) => ({node: child})), ...parts].filter(isDrawn).map((box) => {
      left += valueOf(box) * scale;
      return {...box, left: left - valueOf(box) * scale, width: valueOf(box) * scale};
    });
  }

  function drawTrail() {
    const path = [];
    for (let node = zoomed; node !== top; ) path.unshift((node = tree.parent[node]));
    byId("trail").replaceChildren();
    for (const node of path) element("button", byId("trail"), tree.label(node), {class: "link"}).onclick = () => zoom(node);
    byId("zoom-out").disabled = zoomed === top;
  }

  function drawLegend() {
    const sums = tree.byKind(measure(), phase(), zoomed === ALL ? tree.roots : [zoomed]), whole = sum([...sums.values()]);
    const entries = largestFirst(sums).filter(([kind]) => colored.includes(kind)).map(([kind, value]) => [kind, value, colorOf(kind)]);
    const others = sum([...sums].map(([kind, value]) => (colored.includes(kind) ? 0 : value)));
    byId("legend").replaceChildren();
    if (zoomed !== top) element("li", byId("legend"), `Within ${tree.fullName(zoomed)}:`, {class: "scope"});
    for (const [kind, value, color] of [...entries, ["other types", others, colorOf(null)]]) {
      if (value > whole / 2000) element("li", byId("legend"), `${kind} ${percent(value, whole)}`, {style: `--color:${color}`});
    }
  }

  function readOut(box) {
    pointedAt = box;
    byId("readout").textContent = describe(box);
  }

  function draw() {
    if (tree !== currentTree()) {
      tree = currentTree();
      top = tree.roots.length === 1 ? 0 : ALL;
      zoomed = zoomedRow === undefined ? top : tree.nodeOf[zoomedRow];
      pointedAt = {node: zoomed};
    }
    figures = tree.figures(measure());
    chartWidth = chart.clientWidth;
    chart.replaceChildren();
    boxes = new Map();
    let level = 0;
    for (let row = [{node: zoomed, left: 0, width: 1}]; row.length && level < MOST_LEVELS; level++) {
      row.forEach((box) => place(box, level));
      row = row.flatMap(boxesUnder);
    }
    chart.style.height = level * ROW_HEIGHT + "px";
    boxes.get(zoomed).tabIndex = 0;
    drawTrail();
    drawLegend();
    readOut(pointedAt);
  }

  function zoom(node) {
    const hadFocus = chart.closest("section").contains(document.activeElement);
    zoomed = node;
    zoomedRow = node === top ? undefined : tree.members[node][0];
    pointedAt = {node};
    draw();
    if (hadFocus) boxes.get(node).focus({preventScroll: true});
  }
  const zoomOut = () => zoomed !== top && zoom(tree.parent[zoomed]);

  for (const event of ["mousemove", "focusin"]) chart.addEventListener(event, ({target}) => target.box && readOut(target.box));
  chart.addEventListener("click", ({target: {box}}) => box && (box.part === "own" ? readOut(box) : zoom(box.node)));
  chart.addEventListener("keydown", (event) => {
    const here = event.target, {node, part} = here.box;
    const beside = (other) => (other?.level === here.level ? other : here);
    const next = {
      ArrowLeft: beside(here.previousSibling),
      ArrowRight: beside(here.nextSibling),
      ArrowUp: boxes.get(part ? node : tree.parent[node]) || here,
      ArrowDown: (!part && tree.children(node).map((child) => boxes.get(child)).find(Boolean)) || here,
    }[event.key];
    if (next) {
      event.preventDefault();
      next.focus();
    }
  });
  byId("zoom-out").addEventListener("click", zoomOut);
  document.addEventListener("keydown", ({key}) => key === "Escape" && zoomOut());
  addEventListener("resize", () => chartWidth !== chart.clientWidth && draw());
  painters.push(draw);
}
