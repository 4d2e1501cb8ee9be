"use strict";

// Each candidate is a body of the table. Empty cells go last in both directions.
function sortBy(heading) {
  const descending = heading.getAttribute("aria-sort") === "ascending";
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const key = (body) => {
    const cell = body.rows[0].cells[heading.cellIndex];
    return cell.dataset.order ?? cell.textContent;
  };
  const table = heading.closest("table");
  const bodies = [...table.tBodies].sort((first, second) => {
    const [a, b] = [key(first), key(second)];
    if (a === "" || b === "") return (a === "") - (b === "");
    const order = Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b;
    return descending ? -order : order;
  });
  table.append(...bodies);
}

function showChosen(figure) {
  const chosen = new Set([...figure.querySelectorAll("input:checked")].map((box) => box.value));
  for (const mark of figure.querySelectorAll("[data-series]")) mark.setAttribute("display", chosen.has(mark.dataset.series) ? "inline" : "none");
}

// A page that is served over plain HTTP has no clipboard, so the text is selected as well.
async function copy(button) {
  const line = button.previousElementSibling;
  getSelection().selectAllChildren(line);
  try {
    await navigator.clipboard.writeText(line.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}

for (const heading of document.querySelectorAll(".ranking > thead th")) heading.addEventListener("click", () => sortBy(heading));
for (const figure of document.querySelectorAll("figure")) figure.addEventListener("change", () => showChosen(figure));
for (const button of document.querySelectorAll(".copy")) button.addEventListener("click", () => copy(button));

// The browser's own tooltips come late, and never on a touch screen.
for (const title of document.querySelectorAll("svg title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}
const tip = document.getElementById("tip");
document.addEventListener("pointerover", (event) => {
  tip.textContent = event.target.closest?.("[data-tip]")?.dataset.tip ?? "";
  tip.hidden = tip.textContent === "";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, window.innerWidth - 330))}px`;
  tip.style.top = `${event.clientY + 14}px`;
});
