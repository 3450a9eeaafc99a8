"""One headless Chromium for each process, driven from a thread of its own so that any thread can use it."""

import asyncio
import atexit
import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, ClassVar, TypeVar

import psutil

from ....errors import EnvError, import_extra
from ...workers.guard import Guard

T = TypeVar("T")
VARIABLE = "GATHERRL_CHROMIUM"
# The shell has no windows to draw, and opens a page in half the time.
PROGRAMS = (
    "chromium-headless-shell",
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
)
NEEDLESS = (
    # Every context is a window, whose toolbar would be pages too. These take most of the time of loading a page.
    "InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIReloadButton,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess,RenderDocument,ProactivelySwapBrowsingInstance,BackForwardCache,"
    # This list takes the place of Playwright's, which has these.
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,"
    "LensOverlay,MediaRouter,PaintHolding,ThirdPartyStoragePartitioning,OptimizationHints,Translate,AimEnabled"
)
SWITCHES = (
    f"--disable-features={NEEDLESS}",
    # Whatever belongs to no tab, such as Chromium's own calls home, goes to a proxy that cannot be found.
    "--proxy-server=http://nowhere.invalid",
    "--proxy-bypass-list=<-loopback>",
    "--host-resolver-rules=MAP nowhere.invalid ~NOTFOUND",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--font-render-hinting=slight",
    "--disable-quic",
    "--disable-gpu",
    "--disable-crash-reporter",
    "--disable-smooth-scrolling",
    "--enable-blink-features=ComputedAccessibilityInfo",  # an element's name and role in the accessibility tree
)


def find_chromium() -> str:
    if chosen := os.environ.get(VARIABLE):
        if found := shutil.which(chosen):
            return found
        raise EnvError(f"{VARIABLE} is {chosen}, which is no program.")
    if found := next(filter(None, map(shutil.which, PROGRAMS)), None):
        return found
    raise EnvError(
        f"Found no chromium on PATH. Install it (on Debian: apt install chromium), or name it in {VARIABLE}."
    )


def launch_options() -> dict[str, Any]:
    """Chromium refuses to run as root with its sandbox. For anyone else the sandbox stays on."""
    return {
        "executable_path": find_chromium(),
        "chromium_sandbox": not (hasattr(os, "geteuid") and os.geteuid() == 0),
        "args": list(SWITCHES),
        "ignore_default_args": ["--hide-scrollbars"],  # they take room, and show that there is more
    }


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """If one fails the others still finish, so that nothing is under way when the caller hears of it."""
    results: list[Any] = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class Browser:
    _shared: ClassVar["Browser | None"] = None
    _counting: ClassVar = threading.RLock()

    @classmethod
    def acquire(cls) -> "Browser":
        with cls._counting:
            cls._shared = cls._shared or cls()
            cls._shared.users += 1
            return cls._shared

    def __init__(self) -> None:
        self.api, options = import_extra("playwright.async_api", "playwright", "A web task"), launch_options()
        self.users, self.folder = 0, tempfile.mkdtemp(prefix="gatherrl-")
        self.guards: list[Guard] = []
        self.loop = asyncio.new_event_loop()
        self._spawn, self.loop.subprocess_exec = self.loop.subprocess_exec, self._spawn_driver  # type: ignore[method-assign]
        self.thread = threading.Thread(target=self.loop.run_forever, name="browser", daemon=True)
        self.thread.start()
        try:
            self.run(self._launch(options))
        except BaseException:
            self.quit()
            raise
        atexit.register(self.quit)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self.loop).result()
        except self.api.Error as error:
            raise EnvError(f"The browser failed: {error.message.splitlines()[0]}") from None

    def release(self) -> None:
        with self._counting:
            self.users -= 1
            if not self.users:
                self.quit()

    def quit(self) -> None:
        """By force: a polite end would wait for a browser that hangs, and its profile is thrown away."""
        atexit.unregister(self.quit)
        Browser._shared = None
        if self.loop.is_closed():
            return
        self.loop.set_exception_handler(lambda *_: None)  # Playwright's tasks all lose their connection
        while self.guards:
            self.guards.pop().fire()
        self.run(self._wind_down())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    async def _spawn_driver(self, *command: Any, **options: Any) -> Any:
        """Playwright's driver gets its own session, or a signal to stop training would end it before a checkpoint."""
        own = dict.fromkeys(("TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), self.folder)
        options |= {"env": {**(options.get("env") or os.environ), **own}, "start_new_session": True}
        self.driver, protocol = await self._spawn(*command, **options)
        self.guards.append(Guard(self.driver.get_pid(), self.folder))
        return self.driver, protocol

    async def _launch(self, options: dict[str, Any]) -> None:
        playwright = await self.api.async_playwright().start()
        try:
            self.chromium = await playwright.chromium.launch(**options)
        except self.api.Error as error:
            raise EnvError(f"{options['executable_path']} did not start: {error.message[:1500]}") from None
        self.guards += [Guard(child.pid, self.folder) for child in psutil.Process(self.driver.get_pid()).children()]

    async def _wind_down(self) -> None:
        if driver := getattr(self, "driver", None):
            with contextlib.suppress(ProcessLookupError):
                while driver.get_returncode() is None and os.name == "posix":
                    await asyncio.sleep(0.005)
                driver.close()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
