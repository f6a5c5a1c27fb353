// Names reach the page only through textContent and attributes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const ALL = -1; // the parent of the roots
const childLists = new Map();
data.parent.forEach((parent, row) => {
  if (!childLists.has(parent)) childLists.set(parent, []);
  childLists.get(parent).push(row);
});
const childrenOf = (row) => childLists.get(row) || [];
const column = (key) => data.phases[byId("phase").value][key] || data[key];
const total = (key) => childrenOf(ALL).reduce((sum, row) => sum + column(key)[row], 0);
const nameOf = (row) => (row === ALL ? "everything" : data.name[row] || data.type[row]);

function labelOf(row) {
  const above = data.name[data.parent[row]];
  return above && data.name[row].startsWith(above + ".") ? data.name[row].slice(above.length + 1) : nameOf(row);
}

function scaled(value, base, units) {
  let step = 0;
  for (; value >= base && step < units.length - 1; step++) value /= base;
  return (Number(value.toPrecision(4)) + " " + units[step]).trim();
}
const amount = (value) => scaled(value, 1000, ["", "K", "M", "G", "T", "P", "E"]);
const size = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const duration = (value) => (value ? scaled(value * 1e9, 1000, ["ns", "us", "ms", "s"]) : "0 s");
const percent = (part, whole) => (whole ? (100 * part) / whole : 0).toFixed(1) + "%";
const FORMATS = {flops: amount, macs: amount, params: amount, calls: amount, seconds: duration, memory: size};

function element(tag, parent, text, attributes = {}) {
  const made = document.createElementNS(parent.namespaceURI || document.body.namespaceURI, tag);
  made.textContent = text;
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

function drawNowAndOn(draw, ...controls) {
  controls.forEach((id) => byId(id).addEventListener("input", () => draw()));
  draw();
}
