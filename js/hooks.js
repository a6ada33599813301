import { api } from "../../scripts/api.js";

export const isOurs = (node) => node.comfyClass?.startsWith("H3Pack");

/** Runs `listener` after `target[name]`, which the frontend or another extension may have set. */
export function after(target, name, listener) {
  const earlier = target[name];
  target[name] = function (...args) {
    const result = earlier?.apply(this, args);
    listener(...args);
    return result;
  };
}

/** A function that runs `work` once at the end of the turn, however often it is called in it. */
export function coalesced(work) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    queueMicrotask(() => {
      isDue = false;
      work();
    });
  };
}

/** Runs `listener` after whatever may have changed the graph. The frontend announces some edits only at the next. */
export function onEdit(listener) {
  api.addEventListener("graphChanged", listener);
  for (const kind of ["click", "keyup"]) addEventListener(kind, () => setTimeout(listener), { capture: true });
}
