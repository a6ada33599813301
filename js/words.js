// What the scripts say, in the languages of `locales/`. The frontend gives extensions no way to read those.
import { app } from "../../scripts/app.js";

const WORDS = {
  en: {
    seconds: "s",
    still: "still",
    soundDecides: "the sound decides",
    untrained: (length) => `${length}, untrained`,
    use: (...counts) => `use ${counts.join(" or ")}`,
    lastRun: "From the last run:",
  },
  zh: {
    seconds: "秒",
    still: "静态图",
    soundDecides: "由音轨决定",
    untrained: (length) => `${length}，未训练`,
    use: (...counts) => `请用 ${counts.join(" 或 ")}`,
    lastRun: "上次运行的结果：",
  },
};

export const LANGUAGES = Object.values(WORDS);
export const locale = () => app.extensionManager.setting.get("Comfy.Locale");
export const language = () => (locale() in WORDS ? locale() : "en");
export const words = () => WORDS[language()];
