import type { ComponentChild } from "preact";
import { useState } from "preact/hooks";
import { useAnswer } from "../kernel";
import { Alert, Bar, Listing, Prose, Status } from "../parts";
import type { Directive, Duration } from "../protocol";
import { PairChoice, Player } from "../replay/Player";
import { DirectiveList } from "./DirectiveList";

export function TrialTab({ kernel, picker }: { kernel: number; picker: ComponentChild }) {
  const first = useAnswer("first_directives", { kernel });
  return (
    <>
      <div class="fm-controls">
        {picker}
        <span class="fm-quiet">
          {first.value && first.value.kernels > 1
            ? `By hand, the ${first.value.kernels} kernels of this region become one.`
            : "Edit the steps. Your variables are never touched."}
        </span>
      </div>
      <Status of={first} />
      {first.value && !first.isPending && <Trial key={kernel} kernel={kernel} start={first.value.directives} />}
    </>
  );
}

function Trial({ kernel, start }: { kernel: number; start: Directive[] }) {
  const [directives, setDirectives] = useState(start);
  const [pair, setPair] = useState<number>();
  const [timed, setTimed] = useState<{ directives: Directive[]; round: number }>();
  const attempt = useAnswer("attempt", { kernel, directives, pair }, 150);
  const { tensors = [], kinds = [], domains = [], refusal, replay, html, function: text } = attempt.value ?? {};
  const isLegal = Boolean(text) && !attempt.isPending;
  return (
    <>
      <DirectiveList directives={directives} tensors={tensors} kinds={kinds} domains={domains} onChange={setDirectives}>
        <button type="button" disabled={directives === start} onClick={() => setDirectives(start)}>
          Reset
        </button>
        <button
          type="button"
          class="fm-primary"
          disabled={!isLegal}
          onClick={() => setTimed({ directives, round: (timed?.round ?? 0) + 1 })}
        >
          Time it
        </button>
      </DirectiveList>
      <Status of={attempt} />
      {refusal && <Alert text={`Refused: ${refusal}`} />}
      {timed?.directives === directives && <Timings key={timed.round} kernel={kernel} directives={directives} />}
      {replay && html && text && (
        <div aria-busy={attempt.isPending}>
          <div class="fm-controls fm-ruled">
            <PairChoice replay={replay} onChoose={setPair} />
          </div>
          <Player replay={replay} />
          <div class="fm-controls fm-ruled">
            <Copy key={text} text={text} />
            <span class="fm-quiet">
              <Prose text="Define this in a cell, then use `%%fuse --schedule tuned`." />
            </span>
          </div>
          <Listing html={html} label="Schedule function" />
        </div>
      )}
    </>
  );
}

function Timings({ kernel, directives }: { kernel: number; directives: Directive[] }) {
  const timings = useAnswer("time_both", { kernel, directives });
  if (timings.isPending) return <p class="fm-notice">Compiling, and timing on scratch data…</p>;
  if (!timings.value) return <Status of={timings} />;
  const [theirs, ours] = timings.value;
  const longest = Math.max(theirs.seconds, ours.seconds);
  const row = (label: string, { seconds, text }: Duration, tone: string) => (
    <>
      <span>{label}</span>
      <Bar share={seconds / longest} tone={tone} />
      <b>{text}</b>
    </>
  );
  return (
    <div class="fm-timings" role="status">
      {row("The cell's schedule", theirs, "other")}
      {row(`This one, at ${(theirs.seconds / ours.seconds).toFixed(2)}x its speed`, ours, "kernels")}
    </div>
  );
}

function Copy({ text }: { text: string }) {
  const [label, setLabel] = useState("Copy function");
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(`${text}\n`);
      setLabel("Copied");
    } catch {
      setLabel("The browser refused: select the text below");
    }
  };
  return (
    <button type="button" onClick={copy}>
      {label}
    </button>
  );
}
