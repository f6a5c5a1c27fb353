// A sortable table. A line is {name, get(key)}; on a narrow screen only its name and one measure show.
const COLUMNS = {
  ...MEASURES,
  ...Object.fromEntries(["type", "inputs", "outputs"].map((key) => [key, {title: key, isText: true}])),
  bound: {title: "bound (est.)", isText: true},
  modules: {title: "modules", show: grouped},
  calls: {title: "calls", show: grouped},
  achieved: {title: "achieved", show: rate("FLOP"), of: "flops"},
  bandwidth: {title: "bandwidth", show: rate("B"), of: "bytes_moved"},
};
const SPEEDS = data.isBenchmark ? ["achieved", "bandwidth"] : [];
const DROPPED_FIRST = ["calls", "buffers", "gradients", "bandwidth", "macs", "achieved"];

class Grid {
  constructor(id, draw) {
    Object.assign(this, {table: byId(id), draw, sortKey: null, direction: -1});
    addEventListener("resize", () => this.fit());
  }

  value(line, key) {
    if (key === "name") return line.name;
    if (key === "bound") return boundOf(line.get);
    const {of} = COLUMNS[key];
    if (!of) return line.get(key);
    return line.get(of) && line.get("seconds") && line.isRated?.() !== false ? line.get(of) / line.get("seconds") : null;
  }

  // In the order that the reader chose, or else largest first by `usualKey`, if there is one.
  sorted(lines, usualKey) {
    const key = this.sortKey || usualKey, direction = this.sortKey ? this.direction : -1;
    if (!key) return lines;
    const compare = key === "name" || COLUMNS[key].isText ? new Intl.Collator("en", {numeric: true}).compare : (a, b) => (a || 0) - (b || 0);
    const valued = lines.map((line) => [this.value(line, key), line]);
    return valued.sort((a, b) => direction * compare(a[0], b[0])).map(([, line]) => line);
  }

  toTop() {
    this.table.parentElement.scrollTop = 0;
  }

  setColumns(nameTitle, keys, main, usualKey) {
    Object.assign(this, {keys, main});
    if (this.sortKey !== "name" && !keys.includes(this.sortKey)) this.sortKey = null;
    this.table.tHead.replaceChildren();
    const head = element("tr", this.table.tHead);
    for (const key of ["name", ...keys]) {
      const isText = key === "name" || COLUMNS[key].isText;
      const cell = element("th", head, "", {class: this.classOf(key), scope: "col", "data-key": key});
      const isSorted = key === (this.sortKey || usualKey), direction = this.sortKey ? this.direction : -1;
      if (isSorted) cell.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      element("button", cell, key === "name" ? nameTitle : COLUMNS[key].title, {value: key}).onclick = () => {
        Object.assign(this, {sortKey: key, direction: isSorted ? -direction : isText ? 1 : -1});
        this.draw();
        this.toTop();
        this.table.tHead.querySelector(`[value=${key}]`).focus({preventScroll: true});
      };
      if (key === main) element("th", head, "share", {scope: "col"});
    }
  }

  classOf(key) {
    if (key === "name" || key === this.main) return key === "name" ? "text name" : "";
    return COLUMNS[key].isText ? "text extra quiet" : "extra";
  }

  fill(lines, whole, drawName = (cell, line) => element("span", cell, line.name)) {
    const body = this.table.tBodies[0];
    body.replaceChildren();
    for (const line of lines) {
      const row = element("tr", body), first = element("td", row, "", {class: this.classOf("name"), title: line.name});
      drawName(first, line);
      if (line.get("uncounted")) element("span", first, " (too low: has uncounted operators)", {class: "warning"});
      element("small", first, this.caption(line), {class: "narrow quiet"});
      for (const key of this.keys) {
        const value = this.value(line, key), text = value == null ? "" : (COLUMNS[key].show || String)(value);
        element("td", row, text, {class: this.classOf(key), title: value ?? "", "data-key": key});
        const share = value == null ? "" : percent(value, whole);
        if (key === this.main) element("td", row, share, {class: "share", style: "--share:" + share});
      }
    }
    this.fit();
  }

  // The columns of text, for under the name when there is no room for them.
  caption(line) {
    const [type, inputs, outputs, bound] = ["type", "inputs", "outputs", "bound"].map((key) => this.keys.includes(key) && this.value(line, key));
    return [type, [inputs, outputs].filter(Boolean).join(" \u2192 "), bound && `${bound}-bound`].filter(Boolean).join(" \u00b7 ");
  }

  // Columns give way until the table fits, so that the chosen measure is never off the screen.
  fit() {
    const {table, keys, main} = this, overflows = () => table.offsetWidth > table.parentElement.clientWidth;
    const drop = (key) => table.querySelectorAll(`[data-key="${key}"]`).forEach((cell) => cell.classList.add("dropped"));
    for (const cell of table.querySelectorAll(".dropped")) cell.classList.remove("dropped");
    table.classList.remove("compact");
    if (!overflows()) return;
    table.classList.add("compact");
    keys.filter((key) => COLUMNS[key].isText).forEach(drop);
    for (const key of new Set([...DROPPED_FIRST, ...keys])) if (key !== main && key !== this.sortKey && overflows()) drop(key);
  }
}
