import { useState } from "preact/hooks";
import { Choice, keys, Listing, Prose } from "../parts";
import type { Replay } from "../protocol";
import { Histories } from "./Histories";

export function PairChoice({ replay, onChoose }: { replay: Replay; onChoose: (pair: number) => void }) {
  const options = replay.pairs.map((pair) => pair.join(" → "));
  return options.length ? (
    <Choice label="Producer → consumer" options={options} chosen={replay.pair} onChoose={onChoose} />
  ) : null;
}

/** Each new replay starts at its last frame, which is the schedule as it runs. */
export function Player({ replay }: { replay: Replay }) {
  const [chosen, choose] = useState<{ replay: Replay; place: number }>();
  const last = replay.frames.length - 1;
  if (last < 0) return <p class="fm-quiet">This kernel reads no array, so there is nothing to replay.</p>;

  const place = chosen?.replay === replay ? chosen.place : last;
  const frame = replay.frames[place];
  const go = (to: number) => choose({ replay, place: Math.max(0, Math.min(last, to)) });
  const onKeyDown = keys({
    ArrowLeft: () => go(place - 1),
    ArrowRight: () => go(place + 1),
    Home: () => go(0),
    End: () => go(last),
  });
  return (
    <section class="fm-player" aria-label="Replay, step by step" tabIndex={-1} onKeyDown={onKeyDown}>
      <div class="fm-transport">
        <div class="fm-segments">
          <button type="button" aria-label="Previous step" aria-disabled={place === 0} onClick={() => go(place - 1)}>
            ←
          </button>
          <button type="button" aria-label="Next step" aria-disabled={place === last} onClick={() => go(place + 1)}>
            →
          </button>
        </div>
        <input
          type="range"
          aria-label="Step"
          max={last}
          value={place}
          onInput={(event) => go(event.currentTarget.valueAsNumber)}
        />
        <span class="fm-quiet">
          step {place} of {last}
        </span>
      </div>
      <p class="fm-sentence" aria-live="polite">
        <span class={`fm-outcome fm-${frame.outcome}`}>{frame.outcome}</span> <Prose text={frame.sentence} />
      </p>
      <div class="fm-stage">
        <Histories replay={replay} place={place} />
        <div>
          <h4>Loop nest so far</h4>
          <Listing html={frame.nest} label="Loop nest so far" />
        </div>
      </div>
    </section>
  );
}
