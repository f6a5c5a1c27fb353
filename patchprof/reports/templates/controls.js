painters.push(() => {
  const chosen = phase() === "all" ? "" : phase();
  const tags = {
    phase: chosen,
    columns: chosen && isMemory(measure()) ? "all phases" : chosen,
    measure: [byId("metric").selectedOptions[0].text, hasPhases(measure()) ? chosen : chosen && "all phases"].filter(Boolean).join(", "),
  };
  for (const tag of document.querySelectorAll("[data-shows]")) tag.textContent = tags[tag.dataset.shows];
  byId("memory-note").hidden = measure() !== "memory";
  for (const part of document.querySelectorAll("[data-phase]")) part.hidden = part.dataset.phase !== phase();
  for (const line of document.querySelectorAll("[data-marks]")) line.classList.toggle("chosen", line.dataset.marks === chosen);
});
for (const id of ["metric", "phase", "fold"]) byId(id).addEventListener("input", redraw);
byId("memory").addEventListener("click", ({target}) => {
  if (!target.value) return;
  byId("metric").value = target.value;
  redraw();
  byId("icicle").closest("section").scrollIntoView();
});
// A browser that does restore the controls after Back has done so by the time of this event.
addEventListener("pageshow", ({persisted}) => {
  const changed = byId("metric").selectedIndex || byId("phase").selectedIndex || !byId("fold").checked;
  if (!persisted && (changed || byId("search").value)) redraw();
});
redraw();
