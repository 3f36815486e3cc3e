import type { ComponentChild } from "preact";
import { useState } from "preact/hooks";
import { useAnswer } from "../kernel";
import { Alert, Bar, Listing, Prose, Status } from "../parts";
import type { Duration, Move } from "../protocol";
import { PairChoice, Player } from "../replay/Player";
import { MoveList } from "./MoveList";

export function TrialTab({ kernel, picker }: { kernel: number; picker: ComponentChild }) {
  const first = useAnswer("first_moves", { kernel });
  return (
    <>
      <div class="fm-controls">
        {picker}
        <span class="fm-quiet">
          {first.value && first.value.kernels > 1
            ? `By hand, the ${first.value.kernels} kernels of this stretch of code become one.`
            : "Edit the steps. Your variables are never touched."}
        </span>
      </div>
      <Status of={first} />
      {first.value && !first.isPending && <Trial key={kernel} kernel={kernel} start={first.value.moves} />}
    </>
  );
}

function Trial({ kernel, start }: { kernel: number; start: Move[] }) {
  const [moves, setMoves] = useState(start);
  const [pair, setPair] = useState<number>();
  const [raced, setRaced] = useState<{ moves: Move[]; round: number }>();
  const attempt = useAnswer("attempt", { kernel, moves, pair }, 150);
  const { tensors = [], kinds = [], domains = [], refusal, replay, html, function: text } = attempt.value ?? {};
  const isLegal = Boolean(text) && !attempt.isPending;
  return (
    <>
      <MoveList moves={moves} tensors={tensors} kinds={kinds} domains={domains} onChange={setMoves}>
        <button type="button" disabled={moves === start} onClick={() => setMoves(start)}>
          Reset
        </button>
        <button
          type="button"
          class="fm-primary"
          disabled={!isLegal}
          onClick={() => setRaced({ moves, round: (raced?.round ?? 0) + 1 })}
        >
          Time it
        </button>
      </MoveList>
      <Status of={attempt} />
      {refusal && <Alert text={`Refused: ${refusal}`} />}
      {raced?.moves === moves && <Race key={raced.round} kernel={kernel} moves={moves} />}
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

function Race({ kernel, moves }: { kernel: number; moves: Move[] }) {
  const race = useAnswer("race", { kernel, moves });
  if (race.isPending) return <p class="fm-notice">Compiling, and timing on scratch data…</p>;
  if (!race.value) return <Status of={race} />;
  const [theirs, ours] = race.value;
  const longest = Math.max(theirs.seconds, ours.seconds);
  const row = (label: string, { seconds, text }: Duration, tone: string) => (
    <>
      <span>{label}</span>
      <Bar share={seconds / longest} tone={tone} />
      <b>{text}</b>
    </>
  );
  return (
    <div class="fm-race" role="status">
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
