// A schedule as a form: one row for each call.
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Argument, Directive } from "../protocol";

/** Each method's parameters, with the values that a new step starts from. */
const METHODS: Record<string, Record<string, Argument>> = {
  split: { axis: 0, factor: 8 },
  merge: { outer: 0, inner: 1 },
  reorder: { order: [1, 0] },
  parallelize: { axis: 0, as: "threads" },
  rfactor: { axes: [1] },
  compute_at: { consumer: "", position: 1 },
  store_at: { consumer: "", position: 0 },
  resize: { axis: 0, left: 0, right: 1 },
};

interface Props {
  directives: Directive[];
  tensors: string[];
  /** The parallel types that the device has. */
  kinds: string[];
  /** After each directive, as far as they were legal. */
  domains: string[];
  onChange: (directives: Directive[]) => void;
  children: ComponentChildren;
}

export function DirectiveList({ directives, tensors, kinds, domains, onChange, children }: Props) {
  const result = tensors.at(-1) ?? "";
  const fresh = (tensor: string, method: string) => ({
    tensor,
    method,
    arguments: Object.values(METHODS[method]).map((value) => (value === "" ? result : value)),
  });
  const splice = (place: number, count: number, ...added: Directive[]) =>
    onChange([...directives.slice(0, place), ...added, ...directives.slice(place + count)]);
  return (
    <>
      <ol class="fm-directives">
        {directives.map((directive, place) => {
          const set = (number: number, value: Argument) =>
            splice(place, 1, {
              ...directive,
              arguments: directive.arguments.map((old, at) => (at === number ? value : old)),
            });
          const field = (name: string) => `${name} of step ${place + 1}`;
          return (
            <li key={place}>
              <Word
                label={field("tensor")}
                value={directive.tensor}
                options={tensors}
                onChange={(tensor) => splice(place, 1, { ...directive, tensor })}
              />
              <Word
                label={field("transform")}
                value={directive.method}
                options={Object.keys(METHODS)}
                onChange={(method) => splice(place, 1, fresh(directive.tensor, method))}
              />
              <span class="fm-arguments">
                {Object.keys(METHODS[directive.method]).map((name, number) => {
                  const value = directive.arguments[number];
                  const props = { label: field(name), onChange: (changed: Argument) => set(number, changed) };
                  return (
                    <span key={name}>
                      {name}{" "}
                      {typeof value === "string" ? (
                        <Word {...props} value={value} options={name === "as" ? kinds : tensors} />
                      ) : (
                        <Numbers {...props} value={value as number | number[]} />
                      )}
                    </span>
                  );
                })}
                {directive.arguments[2] === false && "(outer)"}
              </span>
              <code class="fm-domain">{domains[place] ?? (place === domains.length && tensors[0] && "✗")}</code>
              <span class="fm-segments">
                <button
                  type="button"
                  aria-label={`Move step ${place + 1} up`}
                  disabled={place === 0}
                  onClick={() => splice(place - 1, 2, directive, directives[place - 1])}
                >
                  ↑
                </button>
                <button type="button" aria-label={`Remove step ${place + 1}`} onClick={() => splice(place, 1)}>
                  ×
                </button>
              </span>
            </li>
          );
        })}
      </ol>
      <div class="fm-controls">
        <button
          type="button"
          onClick={() => splice(directives.length, 0, fresh(directives.at(-1)?.tensor ?? result, "split"))}
        >
          Add a step
        </button>
        {children}
      </div>
    </>
  );
}

interface FieldProps<T> {
  label: string;
  value: T;
  onChange: (value: T) => void;
}

function Word({ label, value, options, onChange }: FieldProps<string> & { options: string[] }) {
  return (
    <select aria-label={label} value={value} onChange={(event) => onChange(event.currentTarget.value)}>
      {[...new Set([...options, value])].map((option) => (
        <option key={option} value={option}>
          {option}
        </option>
      ))}
    </select>
  );
}

/** One whole number, or a list of them. Text that is not yet either stays in the box, and goes no further. */
function Numbers({ label, value, onChange }: FieldProps<number | number[]>) {
  const [draft, setDraft] = useState<string>();
  const isList = Array.isArray(value);
  const isValid = (text: string) => (isList ? /^\s*-?\d+([\s,]+-?\d+)*[\s,]*$/ : /^-?\d+$/).test(text);
  const props = {
    "aria-label": label,
    "aria-invalid": draft !== undefined && !isValid(draft),
    value: draft ?? [value].flat().join(", "),
    onBlur: () => setDraft(undefined),
    onInput: (event: Event) => {
      const text = (event.currentTarget as HTMLInputElement).value;
      setDraft(text);
      const numbers = (text.match(/-?\d+/g) ?? []).map(Number);
      if (isValid(text)) onChange(isList ? numbers : numbers[0]);
    },
  };
  return isList ? <input type="text" {...props} /> : <input type="number" {...props} />;
}
