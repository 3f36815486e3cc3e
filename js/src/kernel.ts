// Questions to the notebook's kernel, which makes most of what the tabs show only when they ask.
import { createContext } from "preact";
import { useContext, useEffect, useState } from "preact/hooks";
import type { Answers, Overview } from "./protocol";

interface Reply {
  id: string;
  answer?: unknown;
  error?: string;
}

export interface Model {
  get(name: "overview"): Overview;
  send(message: object): void;
  on(event: "msg:custom", listener: (reply: Reply) => void): void;
  off(event: "msg:custom", listener: (reply: Reply) => void): void;
}

export type Ask = <Q extends keyof Answers>(question: Q, keywords: object) => Promise<Answers[Q]>;

export function connect(model: Model): { ask: Ask; close: () => void } {
  const waiting = new Map<string, (reply: Reply) => void>();
  const listener = (reply: Reply) => waiting.get(reply.id)?.(reply);
  model.on("msg:custom", listener);
  const ask: Ask = (question, keywords) =>
    new Promise((resolve, reject) => {
      const id = Math.random().toString(36); // every view of the widget hears every reply
      waiting.set(id, ({ answer, error }) => {
        waiting.delete(id);
        error ? reject(new Error(error)) : resolve(answer as never);
      });
      model.send({ id, question, arguments: keywords });
    });
  return { ask, close: () => model.off("msg:custom", listener) };
}

export const Kernel = createContext<Ask>(() => Promise.reject(new Error("There is no kernel.")));

export interface Answer<T> {
  /** The latest answer, kept until the next arrives. */
  value?: T;
  error?: string;
  isPending: boolean;
}

/** Asks again whenever the keywords change. With null it asks nothing. */
export function useAnswer<Q extends keyof Answers>(question: Q, keywords: object | null, delay = 0) {
  const ask = useContext(Kernel);
  const key = JSON.stringify(keywords);
  const [last, setLast] = useState<{ key: string; value?: Answers[Q]; error?: string }>({ key: "null" });
  useEffect(() => {
    if (key === "null") return setLast({ key });
    let isWanted = true;
    const send = () =>
      ask(question, JSON.parse(key)).then(
        (value) => isWanted && setLast({ key, value }),
        (error) => isWanted && setLast({ key, error: error.message }),
      );
    const timer = setTimeout(send, delay);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [ask, question, key, delay]);
  return { value: last.value, error: last.error, isPending: last.key !== key };
}
