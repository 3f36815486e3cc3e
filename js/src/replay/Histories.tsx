// Two transform histories that grow towards each other, so that their loop axes meet in the middle.
import { useState } from "preact/hooks";
import type { Domain, Frame, Replay } from "../protocol";
import { lastColumn, place as placeAxes, real, type Spot, withAllRoots } from "./placement";

const [ROW, BOX_HEIGHT, TOP, GAP, EDGE, REACH] = [50, 24, 76, 116, 10, 24];
const ROLES = ["producer", "consumer"] as const;

/** Every frame has the height of the tallest, so that nothing below jumps between steps. */
function measure({ frames, axes }: Replay, place: number) {
  const box = Math.max(44, 14 + 7 * Math.max(...axes.map((text) => text.length)));
  const domains = frames.map((frame) => ROLES.map((role) => frame[role] && withAllRoots(frame[role])));
  const spots = domains.map((sides) => sides.map(placeAxes));
  const rows = 1 + Math.max(0, ...spots.flat().flatMap((side) => [...side.values()].map(({ row }) => row)));
  const [columns, column] = [domains[place].map(lastColumn), box + 2 * REACH];
  const middle = EDGE + columns[0] * column + box + GAP / 2;
  const width = middle + GAP / 2 + box + columns[1] * column + EDGE;
  const most = Math.max(...domains.map(([ours, theirs]) => lastColumn(ours) + lastColumn(theirs)));
  const widest = width + (most - columns[0] - columns[1]) * column;
  const at = (side: number, spot: Spot) => ({
    x: side ? width - EDGE - box / 2 - spot.column * column : EDGE + box / 2 + spot.column * column,
    y: TOP + spot.row * ROW,
  });
  return { box, domains: domains[place], spots, middle, width, widest, height: TOP + (rows - 0.5) * ROW + 8, at };
}

/** Mapped axes share a letter. */
function letters(mapped: Frame["mapped"]) {
  const letter = new Map<number, string>();
  let count = 0;
  for (const [ours, theirs] of mapped) {
    const given = letter.get(ours) ?? String.fromCharCode(97 + (count++ % 26));
    letter.set(ours, given).set(theirs, given);
  }
  return letter;
}

function curve(from: { x: number; y: number }, to: { x: number; y: number }) {
  const half = (from.x + to.x) / 2;
  return `M${from.x} ${from.y}C${half} ${from.y} ${half} ${to.y} ${to.x} ${to.y}`;
}

export function Histories({ replay, place }: { replay: Replay; place: number }) {
  const { box, domains, spots, middle, width, widest, height, at } = measure(replay, place);
  const [hovered, hover] = useState<string>();
  const frame = replay.frames[place];
  const letter = letters(frame.mapped);
  const point = (side: number, axis: number, edge = 0) => {
    const { x, y } = at(side, spots[place][side].get(axis) ?? { column: 0, row: 0 });
    return { x: x + (side ? -edge : edge) * (box / 2), y };
  };

  const history = (domain: Domain, side: number) =>
    domain.history.map(({ transform, inputs, outputs, frozen }, order) => {
      const starts = inputs.map((axis) => point(side, axis, 1));
      const x = side ? Math.min(...starts.map(({ x }) => x)) - REACH : Math.max(...starts.map(({ x }) => x)) + REACH;
      const knot = { x, y: starts.reduce((sum, { y }) => sum + y, 0) / starts.length };
      const ends = outputs.map((axis) => point(side, axis, -1));
      const curves = ends.map((end) => `${curve(knot, { x: x + (side ? -REACH : REACH), y: end.y })}H${end.x}`);
      return (
        <g key={order} class={frozen ? "fm-transform fm-frozen" : "fm-transform"}>
          <title>{transform}</title>
          <path d={[...starts.map((start) => curve(start, knot)), ...curves].join("")} />
          {transform && <circle cx={knot.x} cy={knot.y} r={2.5} />}
          <text x={knot.x + (side ? 1 : -1) * (inputs[1] === undefined ? 7 : -5)} y={knot.y + 14}>
            {transform.split("(")[0]}
          </text>
        </g>
      );
    });

  const axes = (domain: Domain, side: number) =>
    [...spots[place][side].keys()].map((drawn) => {
      const [axis, { x, y }] = [real(drawn), point(side, drawn)];
      const parallel = domain.parallel[domain.loop.indexOf(drawn)];
      const origin = domain.history.find(({ outputs }) => outputs.includes(drawn));
      const isFrozen = origin?.frozen && domain.logical.includes(axis);
      const tags = [
        parallel !== "serial" && parallel,
        isFrozen && (domain.root.some((root) => replay.axes[real(root)][0] === "R") ? "rfactor" : "logical"),
        frame.forwarded.includes(axis) && "forwarded",
      ];
      const isNew = place > 0 && !spots[place - 1][side].has(axis);
      const isHovered = hovered && hovered === letter.get(axis);
      return (
        <g
          key={drawn}
          class={`fm-axis fm-kind-${replay.axes[axis][0]} ${isNew || isHovered ? "fm-fresh" : ""}`}
          style={{ transform: `translate(${x}px, ${y}px)` }}
          onPointerEnter={() => hover(letter.get(axis))}
          onPointerLeave={() => hover(undefined)}
        >
          <rect x={-box / 2} y={-BOX_HEIGHT / 2} width={box} height={BOX_HEIGHT} rx={5} />
          <text y={4}>{replay.axes[axis]}</text>
          <text class="fm-tag" y={22}>
            {tags.filter(Boolean).join(", ")}
          </text>
          {letter.has(axis) && (
            <g class="fm-letter" transform={`translate(${(side ? 1 : -1) * (box / 2 - 1)} ${1 - BOX_HEIGHT / 2})`}>
              <circle r={6.5} />
              <text y={3}>{letter.get(axis)}</text>
            </g>
          )}
        </g>
      );
    });

  const { producer, consumer, mismatch, computeAt } = frame;
  const mappedLoops = frame.mapped.filter(
    ([ours, theirs]) => producer?.loop.includes(ours) && consumer.loop.includes(theirs),
  );
  const cut = TOP + ((computeAt ?? 0) - 0.5) * ROW + 4;
  return (
    <div class="fm-histories" style={{ flexBasis: `${Math.max(480, widest * 0.88)}px` }}>
      <svg
        viewBox={`0 0 ${width} ${height}`}
        style={{ maxWidth: `${width * 1.15}px`, minWidth: `${width * 0.72}px` }}
        role="img"
        aria-label={ROLES.map((role) => frame[role] && `${frame[role].name} is ${frame[role].text}.`).join(" ")}
      >
        <rect class="fm-band" x={middle - GAP / 2 - box - 12} y={24} width={GAP + 2 * box + 24} height={height - 25} />
        <text class="fm-tag" x={middle} y={37}>
          loop axes, outermost first
        </text>
        {mappedLoops.map(([ours, theirs]) => (
          <path key={theirs} class="fm-mapping" d={curve(point(0, ours, 1), point(1, theirs, 1))} />
        ))}
        {ROLES.map((role, side) => {
          const domain = domains[side];
          const [x, anchor] = side ? [width - EDGE, "end"] : [EDGE, "start"];
          return (
            <g key={role}>
              <text class="fm-role" x={x} y={14} style={{ textAnchor: anchor }}>
                {role} <tspan>{domain?.name ?? "(not yet made)"}</tspan>
              </text>
              <text class="fm-tag" x={x} y={37} style={{ textAnchor: anchor }}>
                root axes
              </text>
              {domain && history(domain, side)}
              {domain && axes(domain, side)}
            </g>
          );
        })}
        {mismatch !== null && (
          <text class="fm-mismatch" x={middle} y={TOP + mismatch * ROW + 4}>
            ≠ first mismatch
          </text>
        )}
        {computeAt !== null && (
          <g class="fm-compute-at">
            <path d={`M${middle - GAP / 2 - box - 12} ${cut}h${GAP + 2 * box + 24}`} />
            <rect x={middle - 48} y={cut - 9} width={96} height={18} rx={9} />
            <text x={middle} y={cut + 4}>
              compute at {computeAt}
            </text>
          </g>
        )}
      </svg>
      <p class="fm-quiet">
        <b>I</b> iterates, <b>R</b> reduces, <b>B</b> broadcasts. Axes with the same letter are mapped.
      </p>
    </div>
  );
}
