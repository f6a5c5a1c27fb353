// The data holds each row's own figures. A Tree adds them up for its nodes: the rows, or groups of them.
const data = JSON.parse(byId("data").textContent);
const ALL = -1; // the parent of the roots
const SHOW = {amount, bytes: size, seconds: duration, times: grouped}; // by unit
const MEASURES = {
  ...Object.fromEntries(Object.entries(data.measures).map(([key, [title, unit]]) => [key, {title, show: SHOW[unit]}])),
  seconds: {title: "time", show: duration},
  ...Object.fromEntries([...data.uses, "memory"].map((use) => [use, {title: use, show: size}])),
};
const measure = () => byId("metric").value;
const phase = () => byId("phase").value;
const isMemory = (key) => key === "memory" || data.uses.includes(key);
const hasPhases = (key) => !(key in data.held || key === "memory");
const phasesIn = (name) => (name === "all" ? Object.values(data.phases) : [data.phases[name]]);
// The limit that takes more of the roofline's time, as in the header. `get` reads a figure by its key.
function boundOf(get) {
  if (!data.peaks) return "";
  const compute = get("compute_bound_seconds"), memory = get("memory_bound_seconds");
  return compute || memory ? (compute >= memory ? "compute" : "memory") : "";
}

class Tree {
  constructor({name, parent, paramsWithTied, nodeOf}) {
    Object.assign(this, {name, parent, paramsWithTied, known: new Map()});
    this.nodes = [...name.keys()];
    this.nodeOf = nodeOf || this.nodes;
    this.members = name.map(() => []);
    this.nodeOf.forEach((node, row) => this.members[node].push(row));
    this.below = name.map(() => []);
    this.roots = [];
    parent.forEach((above, node) => this.children(above).push(node));
    this.kinds = name.map((text, node) => this.type(node) || text);
  }

  children(node) {
    return node === ALL ? this.roots : this.below[node];
  }

  count(node) {
    return node === ALL ? 1 : this.members[node].length;
  }

  type(node) {
    return node === ALL ? "" : data.type[this.members[node][0]];
  }

  bareName(node) {
    return node === ALL ? "everything" : this.name[node] || this.type(node);
  }

  fullName(node) {
    return this.bareName(node) + (this.count(node) > 1 ? ` \u00d7${this.count(node)}` : "");
  }

  label(node) {
    if (node === ALL) return this.bareName(node);
    const above = this.parent[node], prefix = this.name[above] + ".", name = this.bareName(node);
    const repeats = this.count(node) / this.count(above);
    return (name.startsWith(prefix) ? name.slice(prefix.length) : name) + (repeats > 1 ? ` \u00d7${repeats}` : "");
  }

  // {own, total, whole} of a measure: by node without its children, by node with them, and for all.
  figures(key, inPhase = phase()) {
    const id = `${key} ${hasPhases(key) ? inPhase : ""}`;
    if (!this.known.has(id)) this.known.set(id, this.addUp(key, inPhase));
    return this.known.get(id);
  }

  addUp(key, inPhase) {
    const columns = hasPhases(key)
      ? phasesIn(inPhase).map((figures) => figures[key])
      : (key === "memory" ? data.uses : [key]).map((use) => data.held[use]);
    const own = new Float64Array(this.nodes.length), below = new Float64Array(own.length);
    for (const column of columns) for (let row = 0; row < column.length; row++) own[this.nodeOf[row]] += column[row];
    const total = own.slice();
    for (let node = own.length - 1; node >= 0; node--) {
      // Times already include the children's, which can be the larger where threads overlap.
      if (key === "seconds") own[node] = total[node] - below[node] > 1e-8 ? total[node] - below[node] : 0;
      else total[node] += below[node];
      if (this.parent[node] !== ALL) below[this.parent[node]] += total[node];
    }
    return {own, total, whole: sum(this.roots.map((root) => total[root]))};
  }

  // Inside compiled code a child has work but no time, so its parent's own time is not for its own work.
  ownTimeTest() {
    const seconds = this.figures("seconds"), flops = this.figures("flops").total;
    return (node) => seconds.own[node] > 0 && this.below[node].every((child) => seconds.total[child] || !flops[child]);
  }

  // All that ran within a scope, or undefined for any other node.
  within(node, key) {
    if (!(this.members[node][0] in phasesIn("all")[0].within) || !hasPhases(key)) return undefined;
    return sum(phasesIn(phase()).flatMap(({within}) => this.members[node].map((row) => within[row][key])));
  }

  // Own figures by type of layer, which add up to the whole of these nodes and all under them.
  byKind(key, inPhase = phase(), tops = this.roots) {
    const sums = new Map(), {own} = this.figures(key, inPhase), nodes = [...tops];
    for (const node of nodes) {
      sums.set(this.kinds[node], (sums.get(this.kinds[node]) || 0) + own[node]);
      for (const child of this.below[node]) nodes.push(child);
    }
    return sums;
  }
}

const modules = new Tree(data.modules), folded = data.folded ? new Tree(data.folded) : modules;
const currentTree = () => (byId("fold").checked ? folded : modules);
