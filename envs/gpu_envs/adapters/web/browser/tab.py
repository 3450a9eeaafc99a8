"""One copy's page, in a browser context of its own."""

import asyncio
import contextlib
import io
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from ....errors import EnvError, import_extra, warn_once
from . import events
from .gateway import BLANK, FOLDER_ORIGIN, Gateway
from .process import Browser, together

Element = Mapping[str, Any]
REQUEST_SECONDS, FRAME_SECONDS = 5.0, 3.0
ENDLESS = ("eventsource", "media", "websocket")
# A linear congruential generator, so that one seed gives one page. Each later page of an episode has its own numbers.
SEEDED = """((seed, start) => {
  const later = location.href === new URL(start).href ? '' : location.pathname + location.search;
  for (const character of later) seed = Math.imul(seed, 31) + character.charCodeAt() >>> 0;
  Math.random = () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
})(...%s)"""


class Tab:
    def __init__(self, browser: Browser, size: tuple[int, int], origins: Sequence[str]) -> None:
        self.browser, self.size, self.origins, self.error = browser, size, origins, browser.api.Error
        self.context: Any = None
        self.busy: dict[Any, float] = {}
        """Requests and frames that are loading, each with the time at which to stop waiting for it."""
        self.changes, self.changed = 0, asyncio.Event()
        self.seeding: dict[str, str] | None = None
        self.clicked: tuple[float, float] | None = None
        self.has_mouse = False

    async def open(self, gateway: Gateway, with_miniwob: bool) -> None:
        scripts = ["episode.js", "elements.js", *["miniwob.js"] * with_miniwob]
        self.context = await self.browser.chromium.new_context(
            viewport=dict(zip(("width", "height"), self.size, strict=True)),
            proxy=gateway.proxy(self.origins),
            bypass_csp=True,  # a page's policy could forbid its check
            accept_downloads=False,
        )
        self.context.set_default_timeout(0)  # a whole step has one time limit
        await self.context.add_init_script("".join(Path(__file__).with_name(x).read_text("utf-8") for x in scripts))
        self.page = await self.context.new_page()
        self.devtools = await self.context.new_cdp_session(self.page)
        self.context.on("page", self._close_popup)
        self.page.on("request", self._requested)
        self.page.on("requestfinished", self._done)
        self.page.on("requestfailed", self._failed)
        self.devtools.on("Page.frameRequestedNavigation", lambda event: self._wait_for(event["frameId"], 1))
        self.devtools.on("Page.frameStartedLoading", lambda event: self._wait_for(event["frameId"], REQUEST_SECONDS))
        for name in ("frameStoppedLoading", "frameDetached", "navigatedWithinDocument"):
            self.devtools.on(f"Page.{name}", lambda event: self._done(event["frameId"]))
        await self.devtools.send("Page.enable")

    async def close(self) -> None:
        if self.context:
            await self.context.close()

    async def load(self, url: str, seed: int) -> None:
        """A folder's tab is emptied and used again, which takes a fraction of the time of a new context."""
        if self.seeding:
            if "#" in url or not self.page.url.startswith(FOLDER_ORIGIN):  # a new fragment would load nothing
                await self.page.goto(BLANK)
            await together([self._withdraw_mouse(), self.call("leave")])
            stored = {"origin": FOLDER_ORIGIN, "storageTypes": "all"}
            await self._send(
                [("Page.removeScriptToEvaluateOnNewDocument", self.seeding), ("Storage.clearDataForOrigin", stored)]
            )
        source = SEEDED % json.dumps([seed, url])
        self.seeding = await self.devtools.send("Page.addScriptToEvaluateOnNewDocument", {"source": source})
        self.busy.clear()
        try:
            response = await self.page.goto(url)
        except self.error as error:
            cause = error.message.splitlines()[0].removeprefix("Page.goto: ").partition(" at ")[0]
            raise EnvError(
                f"{url} did not load ({cause}). Is the app running, and where it leads in origins?"
            ) from None
        if response and response.status >= 400:
            raise EnvError(f"{url} answered with status {response.status}.")
        with contextlib.suppress(self.error):  # it has already gone on to another page
            await self.devtools.send("Page.resetNavigationHistory")

    async def begin_miniwob(self, seed: int) -> None:
        await together([self._withdraw_mouse(), self.call("beginMiniwob", seed)])

    async def call(self, function: str, *arguments: Any, frame: Any = None) -> Any:
        """A function of our scripts. Its arguments travel as data."""
        script = "([name, values]) => gatherrl[name](...JSON.parse(values))"
        return await (frame or self.page).evaluate(script, [function, json.dumps(arguments)])

    async def observe(self, **how: Any) -> dict[str, Any]:
        """What is in view, and the check's verdict, once nothing is loading and the page has settled."""
        due = time.monotonic() + 2 * REQUEST_SECONDS
        while True:
            await self._loaded()
            before, how = self.changes, how | {"view": [0, 0, *self.size]}
            try:
                seen = json.loads(await self.call("observe", how))
                if any("corner" in element for element in seen["elements"]):
                    seen["elements"] = await self._with_frames(self.page.main_frame, seen["elements"], (0, 0), how)
                    seen |= await self.call("judge", how["check"], how["answer"]) if how["check"] else {}
            except self.error as error:
                if "context was destroyed" not in error.message:  # by a navigation
                    raise
                continue
            if self.changes == before or time.monotonic() > due:
                self.busy.clear()
                return seen

    async def act(self, verb: str, element: Element | None, text: str | None) -> str | None:
        """Returns why it could not, if so."""
        frame, node = (element.get("frame"), element["node"]) if element else (None, None)
        previous, self.clicked = self.clicked, None
        try:
            if verb == "click":
                given = None if element else ([*map(int, str(text).split(","))], False)
                point, is_icon = given or await self.call("aim", node, frame=frame)
                if point:
                    x, y = np.add(point, element.get("offset", 0) if element else 0).tolist()
                    if is_icon:
                        await self.page.mouse.move(x, y)
                        await self.call("aim", node, frame=frame)  # which applies the style, and so asks for the image
                        await self._loaded()
                    self.clicked, self.has_mouse = None if previous == (x, y) else (x, y), True
                    await self._send(events.click(x, y, 1 if self.clicked else 2))
            elif verb == "scroll":
                await self.call("scroll", node, text, frame=frame)
            elif verb == "press":
                await self.page.keyboard.press(text)
            elif verb == "back":
                history = await self.devtools.send("Page.getNavigationHistory")
                if not history["currentIndex"]:
                    return "There is no earlier page."
                await self.page.go_back(wait_until="commit")
            elif element and verb in element["verbs"]:
                if verb == "select":
                    await self.call("select", node, text, frame=frame)
                elif await self.call("focus", node, text, frame=frame):
                    await self._send(events.typing(text or ""))
        except self.error as error:
            if self.page.is_closed() or "crashed" in error.message:
                raise
            return "That did not work."  # the page has changed since it was seen
        return None

    async def screenshot(self) -> np.ndarray:
        """RGB bytes, [height, width, 3]."""
        image = import_extra("PIL.Image", "pillow", "A screenshot")
        return np.array(image.open(io.BytesIO(await self.page.screenshot())).convert("RGB"))

    async def _with_frames(
        self, parent: Any, elements: Sequence[Element], offset: tuple[float, float], how: Mapping[str, Any]
    ) -> list[Element]:
        """Each inner frame gives way to its elements, whose boxes are then in the coordinates of the tab."""
        found: list[Element] = []
        for element in elements:
            if "corner" not in element:
                box = [*np.add(element["box"][:2], offset).tolist(), *element["box"][2:]]
                found.append({**element, "frame": parent, "offset": offset, "box": box})
                continue
            x, y = np.add(element["corner"], offset).tolist()
            inner = {**how, "root": "body", "check": None, "view": [-x, -y, self.size[0] - x, self.size[1] - y]}
            with contextlib.suppress(self.error, TimeoutError):  # it has gone, or runs no script
                async with asyncio.timeout(FRAME_SECONDS + how["quietMs"] / 1000):
                    handle = await parent.evaluate_handle("index => gatherrl.node(index)", element["node"])
                    if (frame := await handle.content_frame()) and not frame.url.startswith("chrome-error:"):
                        seen = json.loads(await self.call("observe", inner, frame=frame))
                        if seen["scrolls"]:
                            seen["elements"].append(scroller(seen["scrolls"]))
                        found += await self._with_frames(frame, seen["elements"], (x, y), how)
        return found

    async def _withdraw_mouse(self) -> None:
        """Or a new episode would begin with whatever is under it hovered."""
        if self.has_mouse:
            self.clicked, self.has_mouse = None, False
            await self.page.mouse.move(-1, -1)

    async def _send(self, orders: Iterable[events.Event]) -> None:
        await together(self.devtools.send(*order) for order in orders)

    async def _loaded(self) -> None:
        while self.busy and (seconds := max(self.busy.values()) - time.monotonic()) > 0:
            self.changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), seconds)
        if any(not isinstance(each, str) for each in self.busy):
            warn_once(f"A request was still open after {REQUEST_SECONDS:g} s, so its page was read as it stood.")
        self.busy.clear()

    def _wait_for(self, what: Any, seconds: float) -> None:
        self.busy[what], self.changes = time.monotonic() + seconds, self.changes + 1

    def _requested(self, request: Any) -> None:
        if request.resource_type not in ENDLESS:
            self._wait_for(request, REQUEST_SECONDS)

    def _done(self, what: Any) -> None:
        self.busy.pop(what, None)
        self.changed.set()

    def _failed(self, request: Any) -> None:
        self._done(request)
        origin = "{}://{}".format(*urlsplit(request.url))
        is_listed = any(each in (origin, f"{origin}:80", f"{origin}:443") for each in (FOLDER_ORIGIN, *self.origins))
        if self.origins and origin.startswith("http") and not is_listed:
            warn_once(f"A page could not reach {origin}. If it should, add that to origins.")

    async def _close_popup(self, page: Any) -> None:
        with contextlib.suppress(self.error):
            await page.close()


def scroller(directions: Sequence[str]) -> Element:
    """Stands for an inner frame that has more than it shows."""
    blank = {"label": "", "value": None, "checked": False, "options": [], "box": [0] * 4, "colours": ["", ""]}
    return blank | {"role": "frame", "tag": "IFRAME", "node": None, "verbs": ["scroll"], "scrolls": directions}
