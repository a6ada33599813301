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
