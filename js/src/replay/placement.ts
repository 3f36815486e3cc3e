// Where a domain's axes go: roots in column 0, and loop axes in the last column, outermost on top.
import type { Domain } from "../protocol";

export interface Spot {
  column: number;
  row: number;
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
  return domain ? Math.max(0, ...depths(domain).values()) : 0;
}

export function place(domain: Domain, last: number): Map<number, Spot> {
  const depth = depths(domain);
  const spots = new Map(domain.loop.map((axis, row) => [axis, { column: last, row }]));
  const rowOf = (axis: number) => spots.get(axis)?.row ?? 0;
  for (let column = last - 1; column >= 0; column--) {
    // Each axis wants to be level with what is made from it, and moves down if that place is taken.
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
