// The server's messages in the user's language. They arrive in English, and the server has the catalogues.
import { api } from "../../scripts/api.js";
import { language } from "./words.js";

const BATCH = 200; // the most that the route takes at a time
const MOST_KEPT = 2000; // each step's status is a new message

const answers = new Map(); // by `keyOf`: {text, arrival}

const keyOf = (message) => `${language()} ${message}`;

async function ask(messages, entries) {
  let texts = messages; // without the server, English is better than nothing
  try {
    const answer = await api.fetchApi(`/h3pack/messages?language=${language()}`, {
      method: "POST",
      body: JSON.stringify(messages),
    });
    if (answer.ok) texts = await answer.json();
  } catch {}
  entries.forEach((entry, i) => (entry.text = texts[i]));
}

/** This message as the canvas words it, or undefined until `translate` has it. */
export const translation = (message) => answers.get(keyOf(message))?.text;

/** Resolves to these notes or refusals as the canvas words them. What is not ours comes back as it is. */
export async function translate(messages) {
  const keys = new Set(messages.map(keyOf));
  if (answers.size > MOST_KEPT) for (const key of answers.keys()) if (!keys.has(key)) answers.delete(key);
  const missing = [...new Set(messages)].filter((message) => !answers.has(keyOf(message)));
  while (missing.length) {
    const batch = missing.splice(0, BATCH);
    const entries = batch.map(() => ({}));
    const arrival = ask(batch, entries);
    batch.forEach((message, i) => answers.set(keyOf(message), Object.assign(entries[i], { arrival })));
  }
  const entries = messages.map((message) => answers.get(keyOf(message)));
  await Promise.all(entries.map(({ arrival }) => arrival));
  return entries.map(({ text }) => text);
}

api.addEventListener("reconnected", () => answers.clear()); // some were given up on, or the pack is newer
