// Lines over steps. A point is [step, mean], with [lowest, highest] where it stands for many steps.
const LINE_COLORS = ["#3b7ddd", "#e5654b", "#17a08c", "#f0b429", "#8b5cf6", "#d9659f", "#475b8a", "#9bd06f"];
const NAMED_LINES = LINE_COLORS.length;

function showCharts(charts) {
  document.querySelectorAll("canvas.chart").forEach((canvas, n) => showChart(canvas, charts[n]));
}

function showChart(canvas, { lines, resumes, recuts = [], share }) {
  const [height, left, top, bottom] = [200, 56, 8, 178];
  const short = (x) => (x && Math.abs(x) < 1e-3 ? Number(x.toPrecision(5)).toExponential() : number(x));
  const say = share ? (x) => `${number(100 * x)}%` : short;
  const tint = (n) =>
    lines.length > NAMED_LINES ? `hsl(${220 - (200 * n) / lines.length} 65% 50%)` : LINE_COLORS[n];
  let [first, last, low, high] = [Infinity, 0, Infinity, -Infinity];
  for (const [step, ...values] of lines.flatMap((line) => line.points)) {
    [first, last] = [Math.min(first, step), Math.max(last, step)];
    [low, high] = [Math.min(low, ...values), Math.max(high, ...values)];
  }
  const margin = 0.05 * (high - low || Math.abs(high) || 1);
  [low, high] = share ? [0, 1] : [Math.max(low < 0 ? -Infinity : 0, low - margin), high + margin];
  const x = (step) => left + ((canvas.clientWidth - left - 24) * (step - first)) / (last - first || 1);
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);

  const legend = canvas.insertAdjacentElement("beforebegin", document.createElement("p"));
  legend.className = "legend";
  // Many stages shade from the first to the last, so a few of them explain the rest.
  const stride = share ? Math.ceil(lines.length / NAMED_LINES) : 1;
  lines.forEach((line, n) => {
    if (n % stride === 0 || n === lines.length - 1) addLegend(legend, line.label, tint(n));
  });
  const marks = [["resumed", "warn", resumes], ["cut again", "good", recuts]];
  for (const [text, tone, steps] of marks) {
    if (steps.some((step) => step >= first)) addLegend(legend, text, color(tone)).className = "resume";
  }

  keepDrawn(() => {
    const { pen, width } = surface(canvas, height);
    for (const value of ticks(low, high, 5)) {
      label(pen, say(value), left - 8, y(value), "right");
      pen.fillStyle = color("rule");
      pen.fillRect(left, Math.round(y(value)), width - left, 1);
    }
    for (const step of ticks(first, last, Math.min(width / 80, last - first))) {
      label(pen, step.toLocaleString("en"), x(step), bottom + 14, "center");
    }
    for (const [, tone, steps] of marks) {
      pen.fillStyle = color(tone);
      for (const step of steps) if (step >= first) pen.fillRect(Math.round(x(step)), top, 1, bottom - top);
    }
    lines.forEach(({ points }, n) => {
      pen.strokeStyle = pen.fillStyle = tint(n);
      if (points[0].length > 2 && lines.length <= NAMED_LINES) {
        pen.beginPath();
        for (const point of points) pen.lineTo(x(point[0]), y(point[2]));
        for (const point of [...points].reverse()) pen.lineTo(x(point[0]), y(point[3]));
        pen.globalAlpha = 0.25;
        pen.fill();
        pen.stroke();
        pen.globalAlpha = 1;
      }
      pen.beginPath();
      for (const [step, value] of points) pen.lineTo(x(step), y(value));
      pen.lineWidth = 1.5;
      pen.lineJoin = "round";
      pen.stroke();
      if (points.length < 20) for (const [step, value] of points) pen.fillRect(x(step) - 2, y(value) - 2, 4, 4);
    });
  });

  canvas.onpointermove = (event) => {
    const distance = ([step, value]) => Math.hypot(4 * (x(step) - event.offsetX), y(value) - event.offsetY);
    const [name, point] = lines
      .flatMap((line) => line.points.map((point) => [line.label, point]))
      .reduce((best, next) => (distance(next[1]) < distance(best[1]) ? next : best));
    const spread = point.length > 2 ? ` (${say(point[2])} to ${say(point[3])})` : "";
    tip(event, `${name}\nstep ${point[0].toLocaleString("en")}: ${say(point[1])}${spread}`);
  };
}

function addLegend(legend, text, style) {
  const entry = legend.appendChild(document.createElement("span"));
  const swatch = entry.appendChild(document.createElement("i"));
  swatch.style.background = style;
  entry.append(text);
  return swatch;
}
