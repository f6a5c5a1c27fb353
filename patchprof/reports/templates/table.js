{
  const PAGE = 100; // lines are drawn a page at a time, so that a huge model opens at once
  const FIRST_SCREEN = 16;
  const HINTS = {
    tree: "Each row includes its children. Sorting orders siblings; Leaves ranks all layers.",
    leaves: "Every single layer, never folded. A (self) row is a parent without its children, so the rows add up to the total.",
    types: "Each type without its children, so the rows add up to the total.",
  };
  const grid = new Grid("modules", draw), opened = new Map(), untimed = new Set(data.untimed);
  let view = "tree", limit = PAGE, prefersOther = false, drawnMeasure = measure();

  function lineOf(tree, node, part = "total") {
    const rows = tree.members[node], isOwn = part === "own" && tree.children(node).length > 0;
    function get(key) {
      if (key === "type") return tree.type(node);
      if (key in data.shapes) return data.shapes[key][rows[0]];
      if (key === "calls") return data.calls[rows[0]] === null ? null : sum(rows.map((row) => data.calls[row]));
      if (key === "seconds" && untimed.has(rows[0])) return null;
      if (part === "own") return tree.figures(key).own[node];
      return key === "params" ? tree.paramsWithTied[node] : tree.within(node, key) ?? tree.figures(key).total[node];
    }
    return {node, get, name: tree.fullName(node) + (isOwn ? " (self)" : ""), isRated: () => !isOwn || tree.ownTimeTest()(node)};
  }

  // The costliest branches start open, until the first screen is full.
  function openNodes(tree) {
    if (opened.has(tree)) return opened.get(tree);
    const open = new Set(), {total, whole} = tree.figures("flops", "all");
    let waiting = [...tree.roots];
    for (let shown = waiting.length; waiting.length && shown < FIRST_SCREEN; ) {
      const node = waiting.reduce((best, other) => (total[other] > total[best] ? other : best));
      if (open.size && total[node] < whole / 10) break;
      open.add(node);
      shown += tree.children(node).length;
      waiting = waiting.filter((other) => other !== node).concat(tree.children(node));
    }
    return opened.set(tree, open).get(tree);
  }

  function treeLines(tree) {
    const under = (node, depth) => grid.sorted(tree.children(node).map((child) => ({...lineOf(tree, child), depth}))).reverse();
    const lines = [], pending = under(ALL, 0);
    while (pending.length) {
      const line = pending.pop();
      lines.push(line);
      if (openNodes(tree).has(line.node)) for (const child of under(line.node, line.depth + 1)) pending.push(child);
    }
    return lines;
  }

  function leafLines(tree) {
    const owns = ["flops", "seconds", "memory", "uncounted"].map((key) => tree.figures(key).own);
    const listed = tree.nodes.filter((node) => !tree.children(node).length || owns.some((own) => own[node]));
    return listed.map((node) => lineOf(tree, node, "own"));
  }

  function typeLines() {
    const kinds = new Map(), sums = {};
    for (const node of modules.nodes) {
      if (!kinds.has(modules.kinds[node])) kinds.set(modules.kinds[node], []);
      kinds.get(modules.kinds[node]).push(node);
    }
    return [...kinds].map(([name, rows]) => {
      const counts = {modules: rows.length, calls: sum(rows.map((row) => data.calls[row])) || null};
      if (rows.some((row) => untimed.has(row))) counts.seconds = null;
      const get = (key) => (key in counts ? counts[key] : (sums[key] ||= modules.byKind(key)).get(name));
      return {name, get, isRated: () => rows.filter((row) => modules.children(row).length).every(modules.ownTimeTest())};
    });
  }

  // As in the text report: the text holds the query, or fits it as a glob. Case is ignored.
  function matcher(query) {
    const pattern = query.replace(/\[!?[^\]]+\]|\*+|[?.+^${}()|\\[\]]/g, (mark) => {
      if (mark[0] === "*") return ".*";
      if (mark.length > 1) return mark.replace(/[\\^]/g, "\\$&").replace("[!", "[^");
      return mark === "?" ? "." : "\\" + mark;
    });
    let glob = null;
    try {
      glob = new RegExp(`^${pattern}$`, "i");
    } catch {} // a range that runs backwards, such as [9-0], fits nothing
    return (text) => text.toLowerCase().includes(query.toLowerCase()) || glob?.test(text);
  }

  // "attention" is a word of LlamaAttention, but "conv2" is none of Conv2d.
  function hasWord(type, query) {
    const at = type.toLowerCase().indexOf(query.toLowerCase());
    return at >= 0 && !/[a-z]/.test(type[at + query.length] || "");
  }

  // The usual matches are names and whole words of types. All the matches by type are a click away.
  function matches(query) {
    const fits = matcher(query), where = (tree, test) => ({tree, nodes: tree.nodes.filter(test)});
    const byType = {by: "type", ...where(modules, (row) => fits(data.type[row]))};
    const byName = {by: "name", ...where(modules, (row) => fits(modules.name[row]))};
    if (!byName.nodes.length) {
      const fitsFolded = matcher(query.replace(/ x(?=\d)/, " \u00d7"));
      const shown = (node) => [folded.name[node], folded.fullName(node), folded.label(node)];
      return [byType.nodes.length ? byType : {by: "name", ...where(folded, (node) => shown(node).some(fitsFolded))}];
    }
    const byEither = {by: "name or type", ...where(modules, (row) => fits(modules.name[row]) || hasWord(data.type[row], query))};
    const usual = byEither.nodes.length > byName.nodes.length ? byEither : byName;
    if (String(byType.nodes) === String(usual.nodes)) return usual === byEither ? [byType, byName] : [byName];
    return byType.nodes.length ? [usual, byType] : [usual];
  }

  function search(query) {
    const choices = matches(query), [{by, tree, nodes}, other] = prefersOther ? choices.reverse() : choices;
    const isInside = tree.nodes.map(() => false), matched = new Set(nodes);
    for (const node of tree.nodes) isInside[node] = matched.has(tree.parent[node]) || Boolean(isInside[tree.parent[node]]);
    const {total, whole} = tree.figures(measure()), {show, title} = MEASURES[measure()];
    const together = sum(nodes.map((node) => (isInside[node] ? 0 : total[node])));
    byId("found").textContent = nodes.length
      ? `${plural(sum(nodes.map((node) => tree.count(node))), "module")} by ${by}: ${show(together)}, ${percent(together, whole)} of ${title}.`
      : "No name or type matches.";
    if (other) Object.assign(byId("other-matches"), {hidden: false, textContent: `Show ${other.nodes.length} by ${other.by}`});
    return nodes.map((node) => lineOf(tree, node));
  }

  function columnKeys(isTypes) {
    const first = isTypes ? ["modules"] : ["type"], shapes = isTypes ? [] : Object.keys(data.shapes);
    if (isMemory(measure())) return [...first, ...(data.isSummary ? shapes : shapes.slice(-1)), ...data.uses, "memory"];
    const times = data.timed ? ["seconds", ...SPEEDS] : [];
    return [...new Set([...first, ...(data.isSummary ? shapes : []), "calls", "params", "macs", "flops", ...times, measure(), ...(data.peaks ? ["bound"] : [])])];
  }

  function drawBranch(cell, {node, depth}) {
    const tree = currentTree(), open = openNodes(tree);
    cell.style.setProperty("--depth", depth);
    if (!tree.children(node).length) return element("span", cell, tree.label(node), {class: "leaf"});
    element("button", cell, tree.label(node), {"aria-expanded": open.has(node), id: "node" + node}).onclick = () => {
      if (!open.delete(node)) open.add(node);
      draw();
      byId("node" + node).focus();
    };
  }

  function draw() {
    const query = byId("search").value.trim(), shown = query ? "found" : view, tree = currentTree();
    if (drawnMeasure !== measure()) [drawnMeasure, grid.sortKey] = [measure(), null];
    const usualKey = view === "tree" ? null : measure();
    grid.setColumns(shown === "types" ? "type" : "module", columnKeys(shown === "types"), measure(), usualKey);
    byId("found").textContent = HINTS[view];
    byId("other-matches").hidden = true;
    const list = {found: () => search(query), leaves: () => leafLines(modules), types: typeLines}[shown];
    const lines = list ? grid.sorted(list(), usualKey) : treeLines(tree);
    grid.fill(lines.slice(0, limit), tree.figures(measure()).whole, list ? undefined : drawBranch);
    Object.assign(byId("more"), {hidden: lines.length <= limit, textContent: `Show more (${lines.length - limit} left)`});
    for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === shown);
  }

  function startOver() {
    limit = PAGE;
    draw();
    grid.toTop();
  }

  byId("views").addEventListener("click", ({target}) => {
    if (!target.value) return;
    [view, byId("search").value] = [target.value, ""];
    startOver();
  });
  byId("search").addEventListener("input", () => {
    prefersOther = false;
    startOver();
  });
  byId("other-matches").addEventListener("click", () => {
    prefersOther = !prefersOther;
    startOver();
  });
  byId("more").addEventListener("click", () => {
    limit *= 2;
    draw();
  });
  painters.push(draw);
}

{
  const grid = new Grid("operators", draw);
  const isTimed = data.operators.all.some((operator) => operator.seconds);

  function draw() {
    const keys = isTimed ? ["calls", "macs", "flops", "seconds", ...SPEEDS] : ["calls", "macs", "flops"];
    const main = keys.includes(measure()) ? measure() : "flops";
    const lines = data.operators[phase()].map((operator) => ({name: operator.name, get: (key) => operator[key]}));
    grid.setColumns("operator", keys.filter((key) => !isTimed || key !== "macs" || key === main), main, main);
    grid.fill(grid.sorted(lines, main), modules.figures(main).whole);
  }
  painters.push(draw);
}
