"use strict";

// Empty cells go last in both directions.
function sortBy(heading) {
  const descending = heading.getAttribute("aria-sort") === "ascending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const key = (row) => row.cells[heading.cellIndex].dataset.order ?? row.cells[heading.cellIndex].textContent;
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [key(first), key(second)];
    if (a === "" || b === "") return (a === "") - (b === "");
    const order = Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b;
    return descending ? -order : order;
  });
  body.append(...rows);
}

function showChosen(section) {
  const chosen = new Set([...section.querySelectorAll(".switches input:checked")].map((box) => box.value));
  for (const series of section.querySelectorAll(".series")) series.classList.toggle("off", !chosen.has(series.dataset.id));
}

for (const heading of document.querySelectorAll(".ranking th")) heading.addEventListener("click", () => sortBy(heading));

for (const section of document.querySelectorAll("section")) {
  section.addEventListener("change", () => showChosen(section));
  for (const button of section.querySelectorAll("[data-all]")) {
    button.addEventListener("click", () => {
      for (const box of section.querySelectorAll(".switches input")) box.checked = button.dataset.all === "on";
      showChosen(section);
    });
  }
}

// The browser's own tooltips come late, and never on a touch screen.
for (const title of document.querySelectorAll("circle > title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}
const tip = document.getElementById("tip");
document.addEventListener("pointerover", (event) => {
  tip.textContent = event.target.dataset?.tip ?? "";
  tip.hidden = tip.textContent === "";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, window.innerWidth - 330))}px`;
  tip.style.top = `${event.clientY + 14}px`;
});
