// Numbers sort by size, from "none" up to "NaN". Empty cells always come last.
function keyOf(cell) {
  const text = cell.textContent;
  if (text === "NaN" || text === "inf") return Infinity;
  if (text === "none" || text === "-inf") return -Infinity;
  return text === "" || Number.isNaN(Number(text)) ? text : Number(text);
}

function compareKeys(a, b, sign) {
  if (a === "" || b === "") return (a === "") - (b === "");
  if (typeof a === "number" && typeof b === "number") return sign * ((a > b) - (a < b));
  return sign * String(a).localeCompare(String(b), "en", { numeric: true });
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const rows = [...body.rows].map((row) => [keyOf(row.cells[heading.cellIndex]), row]);
    rows.sort(([a], [b]) => compareKeys(a, b, sign));
    body.append(...rows.map(([, row]) => row));
  });
}
