// A line chart of a training run's curves against its iterations.
import { locale } from "./words.js";

const [WIDTH, HEIGHT] = [460, 170];
const [LEFT, TOP, RIGHT, BOTTOM] = [64, 26, 440, 136];
const TICKS = 4;
const COLOURS = { reward: "#4c8fe8", loss: "#4c8fe8", held_out: "#e8802f" }; // of the curves that are lines
const WORDS = {
  en: {
    reward: "Reward: mean and standard deviation",
    loss: "Training loss, as a running mean",
    held_out: "Held-out loss",
    iteration: "iteration",
  },
  zh: { reward: "奖励：均值与标准差", loss: "训练损失（滑动平均）", held_out: "留出损失", iteration: "迭代" },
};

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const label = (x, y, text, anchor, fill = "currentColor") => shape("text", { x, y, fill, "text-anchor": anchor }, text);

/** Each curve is a list of `[iteration, value]`. Those called `low` and `high` are the edges of a band. */
export function chart({ iterations, curves }) {
  const say = WORDS[locale()] ?? WORDS.en;
  const values = Object.values(curves).flatMap((curve) => curve.map(([, value]) => value));
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const margin = 0.05 * (most - least) || 1;
  const [low, high] = [least - margin, most + margin];
  const xOf = (iteration) => LEFT + (RIGHT - LEFT) * (iterations > 1 ? (iteration - 1) / (iterations - 1) : 0.5);
  const yOf = (value) => BOTTOM + ((TOP - BOTTOM) * (value - low)) / (high - low);
  const points = (curve) => curve.map(([iteration, value]) => `${xOf(iteration)},${yOf(value)}`).join(" ");

  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, width: "100%", height: "100%" });
  for (let tick = 0; tick <= TICKS; tick++) {
    const value = low + ((high - low) * tick) / TICKS;
    const iteration = 1 + Math.round(((iterations - 1) * tick) / TICKS);
    const y = yOf(value);
    svg.append(
      shape("line", { x1: LEFT, x2: RIGHT, y1: y, y2: y, stroke: "currentColor", opacity: 0.15 }),
      label(LEFT - 8, y + 4, Number(value.toPrecision(4)), "end"),
      label(xOf(iteration), BOTTOM + 15, iteration, "middle"),
    );
  }
  svg.append(label((LEFT + RIGHT) / 2, HEIGHT - 5, say.iteration, "middle"));
  if (curves.low) {
    const outline = [...curves.high, ...[...curves.low].reverse()];
    svg.append(shape("polygon", { points: points(outline), fill: COLOURS.reward, opacity: 0.25 }));
  }
  for (const [name, colour] of Object.entries(COLOURS)) {
    const curve = curves[name];
    if (!curve?.length) continue;
    const [iteration, value] = curve.at(-1);
    const [x, anchor] = name === "held_out" ? [RIGHT, "end"] : [LEFT, "start"];
    svg.append(
      shape("polyline", { "data-curve": name, points: points(curve), fill: "none", stroke: colour, "stroke-width": 2 }),
      shape("circle", { cx: xOf(iteration), cy: yOf(value), r: 3, fill: colour }),
      label(x, TOP - 10, say[name], anchor, colour),
    );
  }
  return svg;
}
