"""MiniWoB++ tasks as frames of one page, so that one message to the browser steps them all."""

import importlib.util
import io
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import EnvError, import_extra, require_count, suggest
from ..host.env import Arrays, Description, Simulators
from .browser import INSTALL, Browser
from .page_features import FEATURES, encode, require_rows

OPEN = """
const [name, url, count] = arguments;
window[name] = Array.from({length: count}, () => Object.assign(document.createElement('iframe'), {src: url}));
return Promise.all(window[name].map(frame => new Promise(loaded => {
  frame.style = 'position: absolute; left: -500px; top: 0; width: 160px; height: 210px; border: 0; background: white';
  frame.scrolling = 'no';
  frame.onload = () => loaded(0);
  document.body.prepend(frame);
})));
"""
BEGIN = """
function begin(page, seed) {
  // Marks of clicks and a scoreboard are for people.
  page.core.prepareCanvas = page.core.canvasClear = page.core.updateDisplay = page.console.log = () => false;
  page.core.hideDisplay();
  page.core.endEpisode(0);
  page.document.activeElement.blur();
  if (page.jQuery) page.jQuery.fx.off = true;
  page.core.EPISODE_MAX_TIME = 2e9;  // 23 days: steps are counted instead
  page.Math.seedrandom(seed);
  page.core.startEpisodeReal();
}
"""
PLAY = """
function look(page) {
  const elements = [];
  (function visit(node, parent) {
    if (!node || node.ref < 0) return;
    if (node.children.some(child => child.ref > 0)) return node.children.forEach(child => visit(child, node));
    const textOf = from => from.children.filter(child => child.ref < 0).map(child => child.text).join(' ');
    const label = node.tag.startsWith('INPUT') && parent.tag === 'LABEL' ? textOf(parent) : '';
    const value = typeof node.value === 'string' ? node.value : '';
    elements.push({
      ref: node.ref, tag: node.tag, text: node.text || textOf(node) || label || value,
      box: [node.left, node.top, node.width, node.height], colours: [node.fgColor, node.bgColor],
      filled_focused_clicked: [!!node.value, !!node.focused, !!node.tampered],
    });
  })(page.core.getDOMInfo());
  const said = page.core.getUtterance();
  return {instruction: said.utterance ?? said, elements};
}
const [name, orders] = arguments;
return JSON.stringify(window[name].map((frame, index) => {
  const page = frame.contentWindow, [ref, last, seed] = orders[index];
  const next = () => (begin(page, seed), look(page));
  if (ref === null) return {next: next()};
  page.core.elementClick(ref);
  const outcome = {ended: page.WOB_DONE_GLOBAL, reward: page.WOB_RAW_REWARD_GLOBAL, final: look(page)};
  return outcome.ended || last ? {...outcome, next: next()} : outcome;
}));
"""


def task_page(task: str) -> Path:
    found = importlib.util.find_spec("miniwob")
    if not found or not found.origin:
        raise EnvError(f"miniwob:{task} needs miniwob, which is not installed: pip install {INSTALL}")
    pages = {page.stem: page for page in Path(found.origin).with_name("html").glob("miniwob/*.html")}
    if task not in pages:
        raise EnvError(f"MiniWoB++ has no task {task!r}. {suggest(task, pages)}")
    return pages[task]


class WebTasks(Simulators):
    """Row i of an observation is an element, and action i clicks it. The reward is the page's, with no time penalty."""

    def __init__(self, page: Path, num_envs: int, max_elements: int = 24, max_episode_steps: int = 10) -> None:
        require_count("max_elements", max_elements)
        require_count("max_episode_steps", max_episode_steps)
        observations = spaces.Box(-np.inf, np.inf, (max_elements, FEATURES))
        self.description = Description(observations, spaces.Discrete(max_elements), max_episode_steps)
        self.rows, self.limit, self.name = max_elements, max_episode_steps, f"tasks_{secrets.token_hex(4)}"
        self.randoms = [np.random.default_rng() for _ in range(num_envs)]
        self.browser: Browser | None = Browser.acquire()
        self.browser.run(OPEN, self.name, page.as_uri(), num_envs)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        self.randoms = [np.random.default_rng(seed) for seed in seeds] if seeds else self.randoms
        self.steps = np.zeros(len(self.randoms), dtype=np.int64)
        self.pages = [outcome["next"] for outcome in self._play([None] * len(self.steps), self.steps > 0)]
        return {**self._arrays(self.pages), "score_success": np.zeros(len(self.steps), dtype=np.float32)}

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        """A masked action clicks nothing."""
        self.steps += 1
        last = cut | (self.steps >= self.limit)
        refs = [
            page["elements"][action]["ref"] if 0 <= action < len(page["elements"]) else 0
            for page, action in zip(self.pages, actions.tolist(), strict=True)
        ]
        outcomes = self._play(refs, last)
        terminated = np.array([outcome["ended"] for outcome in outcomes], dtype=bool)
        reward = np.array([outcome["reward"] for outcome in outcomes], dtype=np.float32)
        self.steps[terminated | last] = 0
        self.pages = [outcome.get("next", outcome["final"]) for outcome in outcomes]
        final = self._arrays([outcome["final"] for outcome in outcomes], prefix="final_")
        ends = {"terminated": terminated, "truncated": last, "score_success": (reward >= 1).astype(np.float32)}
        return {**self._arrays(self.pages), **final, "reward": reward, **ends}

    def originals(self) -> list[Any]:
        return [self]

    def render(self) -> np.ndarray:
        assert self.browser
        frame = self.browser.run("const [f] = window[arguments[0]]; f.style.left = 0; return f", self.name)
        image = import_extra("PIL.Image", "pillow", "Drawing")
        picture = frame.screenshot_as_png
        self.browser.run("arguments[0].style.left = '-500px'", frame)
        return np.array(image.open(io.BytesIO(picture)).convert("RGB"))

    def close(self) -> None:
        browser, self.browser = self.browser, None
        if browser:
            if browser.users > 1:
                browser.run("window[arguments[0]].forEach(frame => frame.remove())", self.name)
            browser.release()

    def _play(self, refs: Sequence[int | None], last: np.ndarray) -> list[dict[str, Any]]:
        """Each order brings a seed, in case an episode must begin."""
        assert self.browser
        seeds = [str(random.integers(2**63)) for random in self.randoms]
        return json.loads(self.browser.run(BEGIN + PLAY, self.name, list(zip(refs, last.tolist(), seeds, strict=True))))

    def _arrays(self, pages: Sequence[dict[str, Any]], prefix: str = "") -> Arrays:
        counts = np.array([len(page["elements"]) for page in pages])
        if not prefix:  # nothing is chosen on a final page
            require_rows(counts.max(), self.rows, "elements")
        obs = np.stack([encode(page["instruction"], page["elements"], self.rows) for page in pages])
        return {f"{prefix}obs": obs, f"{prefix}action_mask": np.arange(self.rows) < counts.clip(min=1)[:, None]}
