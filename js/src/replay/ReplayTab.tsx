import type { ComponentChild } from "preact";
import { useState } from "preact/hooks";
import { useAnswer } from "../kernel";
import { Status } from "../parts";
import { PairChoice, Player } from "./Player";

export function ReplayTab({ kernel, picker }: { kernel: number; picker: ComponentChild }) {
  const [pairs, setPairs] = useState<Record<number, number>>({});
  const answer = useAnswer("replay", { kernel, pair: pairs[kernel] });
  const replay = answer.value;
  return (
    <>
      <div class="fm-controls">
        {picker}
        {replay && <PairChoice replay={replay} onChoose={(pair) => setPairs({ ...pairs, [kernel]: pair })} />}
      </div>
      <Status of={answer} />
      {replay && <Player replay={replay} />}
    </>
  );
}
