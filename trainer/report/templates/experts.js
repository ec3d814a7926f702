// A row for each layer and a cell for each expert, colored by its load over the layer's mean.
function showExperts(canvas, load, holders, deadShare) {
  const rows = Object.entries(load);
  const count = Math.max(...rows.map(([, shares]) => shares.length));
  const [left, rowHeight] = [56, clamp(Math.floor(400 / rows.length), 4, 22)];
  const bottom = rows.length * rowHeight;
  const cellWidth = () => (canvas.clientWidth - left) / count;
  // Full blue is an almost idle expert, and full red one with three times the mean.
  const tint = (share) =>
    share < 1 ? `rgb(59 125 221 / ${1 - share})` : `rgb(229 101 75 / ${Math.min(1, (share - 1) / 2)})`;
  const legend = canvas.previousElementSibling;
  addLegend(legend, "dead", "var(--ink)");
  for (const share of [0.1, 0.5, 1.5, 2, 3]) addLegend(legend, `${share} × the mean`, tint(share));

  keepDrawn(() => {
    const { pen } = surface(canvas, bottom + 22);
    const cell = cellWidth();
    const gap = Math.min(cell, rowHeight) > 8 ? 1 : 0;
    rows.forEach(([layer, shares], row) => {
      const y = row * rowHeight;
      if (row % Math.ceil(14 / rowHeight) === 0) label(pen, `layer ${layer}`, left - 8, y + Math.max(6, rowHeight / 2), "right");
      shares.forEach((share, expert) => {
        for (const style of [color("page"), share < deadShare ? color("ink") : tint(share)]) {
          pen.fillStyle = style;
          pen.fillRect(left + expert * cell, y, cell - gap, rowHeight - gap);
        }
      });
    });
    for (let expert = 0; expert < count; expert += Math.ceil(30 / cell)) {
      label(pen, expert, left + (expert + 0.5) * cell, bottom + 12, "center");
    }
    pen.fillStyle = color("ink");
    for (let n = 1; n < holders; n++) pen.fillRect(left + (n * count * cell) / holders - 1, 0, 1, bottom);
  });

  canvas.onpointermove = (event) => {
    const [layer, shares] = rows[Math.floor(event.offsetY / rowHeight)] ?? [];
    const expert = Math.floor((event.offsetX - left) / cellWidth());
    const share = shares?.[expert];
    tip(event, share === undefined ? "" : `layer ${layer}, expert ${expert}\n${number(share)} × the mean`);
  };
}
