// The measured and the predicted step on one time axis. page.py says how actions are packed.
const KINDS = [
  { name: "forward", color: "forward" },
  { name: "backward", color: "backward" },
  { name: "input gradient", color: "backward" },
  { name: "weight gradient", color: "weight" },
];
const [GUTTER, AXIS] = [56, 24];
const time = (s) => (s >= 1 ? `${number(+s.toFixed(3))} s` : `${number(+(1e3 * s).toFixed(2))} ms`);

function unpack({ stages, tick_s, chunks, parents }) {
  const trunks = new Set(parents);
  return stages.map((numbers) => {
    const actions = [];
    for (let n = 0, clock = 0; n < numbers.length; n += 3) {
      const [gap, length, which] = numbers.slice(n, n + 3);
      const place = Math.floor(which / KINDS.length);
      const microbatch = Math.floor(place / chunks);
      clock += gap + length;
      actions.push({
        idle: gap * tick_s,
        start: (clock - length) * tick_s,
        end: clock * tick_s,
        kind: which % KINDS.length,
        chunk: place % chunks,
        microbatch,
        parent: parents[microbatch] ?? -1,
        isTrunk: trunks.has(microbatch),
      });
    }
    return actions;
  });
}

function drawStages(canvas, stages, row, [from, to]) {
  const { pen, width } = surface(canvas, row * stages.length + AXIS);
  const x = (s) => GUTTER + ((width - GUTTER) * (clamp(s, from, to) - from)) / (to - from);
  const [height, fills] = [row - (row > 10 ? 3 : 1), KINDS.map((kind) => color(kind.color))];
  const [track, card] = [color("page"), color("card")];
  const [ink, mark] = [color("ink"), row > 10 ? 3 : 1];
  stages.forEach((actions, stage) => {
    const y = row * stage;
    if (stage % Math.ceil(14 / row) === 0) label(pen, `stage ${stage}`, 0, y + Math.max(height / 2, 5), "left");
    pen.fillStyle = track;
    pen.fillRect(GUTTER, y, width, height);
    const chunks = [...new Set(actions.map((action) => action.chunk))];
    for (const { start, end, kind, chunk, microbatch, isTrunk } of actions) {
      const [left, length] = [x(start), x(end) - x(start)];
      if (!length) continue;
      pen.globalAlpha = chunks.indexOf(chunk) % 2 ? 0.68 : 1;
      pen.fillStyle = fills[kind];
      pen.fillRect(left, y, length > 4 ? length - 1 : length, height);
      pen.globalAlpha = 1;
      if (isTrunk) {
        pen.fillStyle = ink;
        pen.fillRect(left, y + height - mark, length > 4 ? length - 1 : length, mark);
      }
      if (row > 12 && length > 7 * `${microbatch}`.length + 4) {
        label(pen, microbatch, left + length / 2, y + height / 2 + 1, "center", kind === 3 ? "#1b2230" : card);
      }
    }
  });
  for (const s of ticks(from, to, width / 90)) {
    if (x(s) < width - 30) label(pen, time(s), x(s), row * stages.length + 11, "center");
  }
  return pen;
}

function describe(actions, stage, s) {
  const action = actions?.find(({ end }) => s <= end);
  if (!action) return "";
  if (s < action.start) return `stage ${stage} idle\n${time(action.idle)}`;
  const lends = action.isTrunk ? ", a trunk" : "";
  const reads = action.parent < 0 ? "" : `, reads ${action.parent}`;
  return (
    `${KINDS[action.kind].name}, microbatch ${action.microbatch}${lends}${reads}\n` +
    `stage ${stage}, chunk ${action.chunk}\n${time(action.end - action.start)}, from ${time(action.start)}`
  );
}

function showTimelines(packed) {
  if (!packed.length) return;
  const timelines = packed.map(unpack);
  const canvases = document.querySelectorAll("#timeline canvas");
  const row = clamp(Math.floor(320 / timelines[0].length), 4, 28);
  const whole = [0, Math.max(...packed.map((timeline) => timeline.span_s)) || 1];
  let view = whole;
  const draw = () => timelines.map((stages, n) => drawStages(canvases[n], stages, row, view));

  const used = new Set(timelines.flat(2).map((action) => action.kind));
  KINDS.forEach((kind, n) => {
    if (used.has(n)) addLegend(document.getElementById("kinds"), kind.name, `var(--${kind.color})`);
  });
  if (packed.some(({ parents }) => parents.length)) {
    addLegend(document.getElementById("kinds"), "underlined: a trunk, which later microbatches read", "var(--ink)");
  }
  keepDrawn(draw);

  canvases.forEach((canvas, n) => {
    const at = (x) => view[0] + (view[1] - view[0]) * clamp((x - GUTTER) / (canvas.clientWidth - GUTTER), 0, 1);
    let grabbed = null;
    canvas.onpointerdown = (event) => {
      grabbed = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const stage = Math.floor(event.offsetY / row);
      if (grabbed === null) return tip(event, describe(timelines[n][stage], stage, at(event.offsetX)));
      const pen = drawStages(canvas, timelines[n], row, view);
      pen.fillStyle = "#8885";
      pen.fillRect(grabbed, 0, event.offsetX - grabbed, row * timelines[n].length);
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      const range = [at(grabbed), at(event.offsetX)].sort((a, b) => a - b);
      const dragged = event.type === "pointerup" && grabbed !== null && Math.abs(event.offsetX - grabbed) > 4;
      if (dragged && range[1] > range[0]) view = range;
      grabbed = null;
      draw();
    };
    canvas.ondblclick = () => {
      view = whole;
      draw();
    };
  });
}
