import type { ComponentChild } from "preact";
import { useState } from "preact/hooks";
import { useAnswer } from "./kernel";
import { Listing, Status } from "./parts";

interface Props {
  kernel: number;
  picker: ComponentChild;
  device: string;
  isLoop: boolean;
}

export function CodeTab({ kernel, picker, device, isLoop }: Props) {
  const [wanted, setForm] = useState("loops");
  const form = isLoop && wanted === "loops" ? "source" : wanted; // a compiled loop has no loop IR
  const code = useAnswer("code", { kernel, form });
  const [source, assembly] = device === "cuda" ? ["CUDA", "PTX"] : ["LLVM IR", "Assembly"];
  return (
    <>
      <div class="fm-controls">
        {picker}
        <div class="fm-segments">
          {Object.entries({ ...(!isLoop && { loops: "Loop nest" }), source, assembly }).map(([name, label]) => (
            <button key={name} type="button" aria-pressed={name === form} onClick={() => setForm(name)}>
              {label}
            </button>
          ))}
        </div>
      </div>
      <Status of={code} />
      <div aria-busy={code.isPending}>{code.value && <Listing html={code.value} label="Generated code" />}</div>
    </>
  );
}
