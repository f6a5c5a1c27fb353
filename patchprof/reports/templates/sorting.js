// A click on a title sorts by its column: figures from the largest, and text from A. Blanks come last.
for (const table of document.querySelectorAll("table.sortable")) {
  const body = table.tBodies[0], byText = new Intl.Collator("en", {numeric: true}).compare;
  const compare = (a, b) => (a.dataset.value && b.dataset.value ? a.dataset.value - b.dataset.value : byText(a.textContent, b.textContent));
  table.tHead.addEventListener("click", ({target}) => {
    const title = target.closest("th");
    if (!title) return;
    const ascends = title.hasAttribute("aria-sort") ? title.getAttribute("aria-sort") === "descending" : title.matches(".text");
    for (const other of title.parentElement.cells) other.removeAttribute("aria-sort");
    title.setAttribute("aria-sort", ascends ? "ascending" : "descending");
    const cells = [...body.rows].map((row) => row.cells[title.cellIndex]);
    cells.sort((a, b) => !a.textContent - !b.textContent || (ascends ? 1 : -1) * compare(a, b));
    body.append(...cells.map((cell) => cell.parentElement));
  });
}
