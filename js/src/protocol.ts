// What fuser_magic/display/widget.py sends. Strings are the user's text, unless their type is Markup.

/** HTML or SVG in which Python has escaped the user's text. */
export type Markup = string;

/** First line, first column, last line, end column. */
export type Span = [number, number, number, number];

export interface Item {
  id: string;
  kind: "input" | "stored" | "buffer" | "register" | "view" | "unfused" | "loop" | "kernel";
  title: string;
  type: string;
  explanation: string;
  advice: string;
  source: number;
  spans: Span[];
}

export interface Drawing {
  svg: Markup;
  collapsed: string[];
  items: Item[];
}

export interface Excerpt {
  function: string;
  first: number;
  lines: string[];
}

export interface Duration {
  seconds: number;
  text: string;
}

export interface Overview {
  headline: string[];
  note: string;
  kernels: { label: string; device: string }[];
  /** Compiled loops, which have no schedule. They are numbered after `kernels`. */
  loops: { label: string; device: string }[];
  graph: { sources: Excerpt[]; drawing: Drawing; remarks: string[] };
  timing: {
    kernels: { cells: string[]; seconds: number; bytes: number; device: string }[];
    unfused: { cells: string[]; seconds: number }[];
    omitted: number;
    phases: (Duration & { name: string })[];
    comparison: [string, string][];
    remarks: string[];
  };
}

/** A number stands for each axis. */
export interface Domain {
  name: string;
  text: string;
  root: number[];
  logical: number[];
  loop: number[];
  parallel: string[];
  history: { transform: string; inputs: number[]; outputs: number[]; frozen: boolean }[];
}

export interface Frame {
  outcome: string;
  sentence: string;
  changed: string;
  producer: Domain | null;
  consumer: Domain;
  /** Pairs of mapped axes: the producer's, then the consumer's. */
  mapped: [number, number][];
  forwarded: number[];
  mismatch: number | null;
  computeAt: number | null;
  nest: Markup;
}

export interface Replay {
  pairs: [string, string][];
  pair: number;
  frames: Frame[];
  axes: string[];
}

export type Argument = number | string | boolean | number[];

export interface Directive {
  tensor: string;
  method: string;
  arguments: Argument[];
}

export interface Attempt {
  tensors: string[];
  kinds: string[];
  domains: string[];
  refusal?: string;
  replay?: Replay;
  function?: string;
  html?: Markup;
}

export interface Answers {
  drawing: Drawing;
  replay: Replay;
  first_directives: { directives: Directive[]; kernels: number };
  attempt: Attempt;
  time_both: [Duration, Duration];
  code: Markup;
  bandwidth: number;
  export: string;
}
