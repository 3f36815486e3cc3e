// Where a domain's axes go: roots in column 0, and loop axes in the last column, outermost on top.
import type { Domain } from "../protocol";

export interface Spot {
  column: number;
  row: number;
}

/** A root axis that is also a loop axis is drawn twice, and the complement of its number stands for the first. */
export function withAllRoots(domain: Domain): Domain {
  const untouched = domain.root.filter((axis) => domain.loop.includes(axis));
  const passes = untouched.map((axis) => ({ transform: "", inputs: [~axis], outputs: [axis], frozen: false }));
  const root = domain.root.map((axis) => (untouched.includes(axis) ? ~axis : axis));
  return { ...domain, root, history: [...passes, ...domain.history] };
}

export function real(axis: number) {
  return axis < 0 ? ~axis : axis;
}

function depths({ root, history }: Domain) {
  const depth = new Map(root.map((axis) => [axis, 0]));
  for (const { inputs, outputs } of history) {
    const below = 1 + Math.max(...inputs.map((axis) => depth.get(axis) ?? 0));
    for (const axis of outputs) depth.set(axis, below);
  }
  return depth;
}

export function lastColumn(domain: Domain | null) {
  return Math.max(1, ...(domain ? depths(domain).values() : []));
}

export function place(domain: Domain | null): Map<number, Spot> {
  if (!domain) return new Map();
  const [depth, last] = [depths(domain), lastColumn(domain)];
  const spots = new Map(domain.loop.map((axis, row) => [axis, { column: last, row }]));
  const rowOf = (axis: number) => spots.get(axis)?.row ?? 0;
  for (let column = last - 1; column >= 0; column--) {
    // Each axis is placed level with its outputs, and moves down if that place is taken.
    const wishes = domain.history.flatMap(({ inputs, outputs }) => {
      const level = outputs.reduce((sum, axis) => sum + rowOf(axis), 0) / outputs.length;
      const spread = inputs.map((axis, order) => ({ axis, row: level + order - (inputs.length - 1) / 2 }));
      return spread.filter(({ axis }) => depth.get(axis) === column);
    });
    let free = 0;
    for (const { axis, row } of wishes.sort((one, other) => one.row - other.row)) {
      spots.set(axis, { column, row: Math.max(row, free) });
      free = rowOf(axis) + 1;
    }
  }
  return spots;
}
