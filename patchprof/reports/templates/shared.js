// Names reach the page only through textContent and attributes, never as markup.
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const grouped = (number) => String(number).replace(/\B(?=(\d{3})+$)/g, ",");
const plural = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

function scaled(value, base, units) {
  let step = 0;
  for (; value >= base * 0.99995 && step < units.length - 1; step++) value /= base;
  return (Number(value.toPrecision(4)) + " " + units[step]).trim();
}
const PREFIXES = ["", "K", "M", "G", "T", "P", "E"];
const amount = (value) => scaled(value, 1000, PREFIXES);
const rate = (unit) => (value) => scaled(value, 1000, PREFIXES.map((prefix) => `${prefix}${unit}/s`));
const size = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const duration = (value) => (value ? scaled(value * 1e9, 1000, ["ns", "us", "ms", "s"]) : "0 s");
const percent = (part, whole) => (whole ? (100 * part) / whole : 0).toFixed(1) + "%";

function element(tag, parent, text = "", attributes = {}) {
  const made = document.createElementNS(parent.namespaceURI, tag);
  made.textContent = text;
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

// Every part of the page is drawn from the controls as they stand, by one call of redraw.
const painters = [];
const redraw = () => painters.forEach((paint) => paint());
