import type { ComponentChild } from "preact";
import { useState } from "preact/hooks";
import { useAnswer } from "./kernel";
import { Listing, Status } from "./parts";

export function CodeTab({ kernel, picker, device }: { kernel: number; picker: ComponentChild; device: string }) {
  const [form, setForm] = useState("loops");
  const code = useAnswer("code", { kernel, form });
  const [source, assembly] = device === "cuda" ? ["CUDA", "PTX"] : ["LLVM IR", "Assembly"];
  return (
    <>
      <div class="fm-controls">
        {picker}
        <div class="fm-segments">
          {Object.entries({ loops: "Loop nest", source, assembly }).map(([name, label]) => (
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
