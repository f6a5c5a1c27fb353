{
  const PAGE = 300; // rows are drawn a page at a time, so that a huge model opens at once
  const head = byId("modules").tHead.rows[0], body = byId("modules").tBodies[0];
  const columns = {name: "module", type: "type", calls: "calls", params: "params", macs: "MACs", flops: "FLOPs", share: "of FLOPs", seconds: "time", memory: "memory"};
  if (!data.timed) delete columns.seconds;
  const isText = (key) => key === "name" || key === "type";
  const collator = new Intl.Collator("en", {numeric: true});
  const open = new Set(childrenOf(ALL));
  let sortKey = null, direction = 1, limit = PAGE;
  // A wrapper with few children says little, so the costliest one starts open.
  const costliest = (rows) => rows.reduce((best, row) => (column("flops")[row] > column("flops")[best] ? row : best));
  for (let row = 0; childrenOf(row).length && childrenOf(row).length < 6 && open.size < 8; ) {
    open.add((row = costliest(childrenOf(row))));
  }

  function sorted(rows) {
    if (!sortKey) return rows;
    const values = column(sortKey === "share" ? "flops" : sortKey);
    const compare = isText(sortKey) ? collator.compare : (a, b) => a - b;
    return [...rows].sort((a, b) => direction * compare(values[a], values[b]));
  }

  function openRows() {
    const listed = [], pending = [[ALL, -1]];
    while (pending.length) {
      const [row, depth] = pending.pop();
      if (row !== ALL) listed.push([row, depth]);
      if (row === ALL || open.has(row)) {
        [...sorted(childrenOf(row))].reverse().forEach((child) => pending.push([child, depth + 1]));
      }
    }
    return listed;
  }

  function matchingRows(query) {
    const matches = (row) => (data.name[row] + "\n" + data.type[row]).toLowerCase().includes(query);
    return sorted([...data.name.keys()].filter(matches)).map((row) => [row, null]);
  }

  function nameCell(line, row, depth) {
    const cell = element("td", line, "", {class: "text", title: nameOf(row)});
    cell.style.paddingLeft = 8 + 16 * Math.min(depth, 30) + "px";
    if (depth === null || !childrenOf(row).length) {
      element("span", cell, depth === null ? nameOf(row) : labelOf(row), {class: "leaf"});
      return;
    }
    const toggle = element("button", cell, labelOf(row), {"aria-expanded": open.has(row), id: "row" + row});
    toggle.addEventListener("click", () => {
      if (!open.delete(row)) open.add(row);
      draw();
      byId("row" + row).focus();
    });
  }

  function draw() {
    const query = byId("search").value.trim().toLowerCase(), flops = total("flops");
    const listed = query ? matchingRows(query) : openRows();
    body.replaceChildren();
    for (const [row, depth] of listed.slice(0, limit)) {
      const line = element("tr", body, ""), share = percent(column("flops")[row], flops);
      for (const key of Object.keys(columns)) {
        if (key === "name") nameCell(line, row, depth);
        else if (key === "type") element("td", line, data.type[row], {class: "text quiet"});
        else if (key === "share") element("td", line, share, {class: "share", style: "--share:" + share});
        else element("td", line, FORMATS[key](column(key)[row]), {title: column(key)[row]});
      }
    }
    byId("found").textContent = query ? listed.length + " found" : "";
    byId("more").hidden = listed.length <= limit;
    byId("more").textContent = `Show more (${listed.length - limit} left)`;
  }

  for (const [key, title] of Object.entries(columns)) {
    const cell = element("th", head, "", {class: isText(key) ? "text" : "", scope: "col"});
    element("button", cell, title).addEventListener("click", () => {
      direction = sortKey === key ? -direction : isText(key) ? 1 : -1;
      sortKey = key;
      [...head.cells].forEach((other) => other.removeAttribute("aria-sort"));
      cell.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      draw();
    });
  }
  byId("more").addEventListener("click", () => {
    limit *= 2;
    draw();
  });
  drawNowAndOn(draw, "search", "phase");
}
