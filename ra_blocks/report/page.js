// A click on a heading sorts by its column: numbers from the largest, and missing ones always last.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const isNumber = heading.classList.contains("number");
    const before = heading.getAttribute("aria-sort");
    const sign = (before ? before === "ascending" : isNumber) ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

    const body = heading.closest("table").tBodies[0];
    const order = (first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
      if (!isNumber) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      const [x, y] = [a.dataset.value, b.dataset.value];
      return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y);
    };
    body.classList.add("sorted");
    body.append(...[...body.rows].sort(order));
  });
}
