"""One headless Chromium for each process, with no network and nothing downloaded."""

import atexit
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any, ClassVar

from ...errors import EnvError, import_extra
from ..workers.guard import Guard

INSTALL = "miniwob selenium"
PROGRAMS = {
    "GATHERRL_CHROMIUM": ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"),
    "GATHERRL_CHROMEDRIVER": ("chromedriver",),
}
SWITCHES = (
    "--headless=new",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-crash-reporter",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--allow-file-access-from-files",  # the tasks are frames of one local page, whose script must reach into them
)


def find_program(variable: str) -> str:
    if chosen := os.environ.get(variable):
        if found := shutil.which(chosen):
            return found
        raise EnvError(f"{variable} is {chosen}, which is no program.")
    if found := next(filter(None, map(shutil.which, PROGRAMS[variable])), None):
        return found
    raise EnvError(
        f"Found no {PROGRAMS[variable][0]} on PATH. Install it (on Debian: apt install chromium chromium-driver), "
        f"or name it in {variable}."
    )


def switches() -> list[str]:
    """Chromium refuses to run as root with its sandbox. For anyone else the sandbox stays on."""
    return [*SWITCHES, *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else [])]


class Browser:
    _shared: ClassVar["Browser | None"] = None

    @classmethod
    def acquire(cls) -> "Browser":
        cls._shared = cls._shared or cls()
        cls._shared.users += 1
        return cls._shared

    def __init__(self) -> None:
        webdriver = import_extra("selenium.webdriver", INSTALL, "A web task")
        from selenium.common import WebDriverException
        from selenium.webdriver.remote.client_config import ClientConfig

        options = webdriver.ChromeOptions()
        options.binary_location, driver = map(find_program, PROGRAMS)
        self.users, self.folder, self.guard = 0, tempfile.mkdtemp(prefix="gatherrl-"), None
        self.lock = threading.Lock()  # for whoever moves a frame into view
        for switch in switches():
            options.add_argument(switch)
        # With both programs named, Selenium has nothing to fetch. These forbid it anyway.
        os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
        own = dict.fromkeys(("TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), self.folder)
        service = webdriver.ChromeService(driver, env={**os.environ, **own}, popen_kw={"start_new_session": True})
        try:
            service.start()
            self.process, self.guard = service.process, Guard(service.process.pid, self.folder)
            connection = ClientConfig(service.service_url, proxy=webdriver.Proxy({"proxyType": "DIRECT"}), timeout=300)
            self.service = service
            self.driver = webdriver.Remote(service.service_url, options=options, client_config=connection)
            (page := Path(self.folder, "tasks.html")).write_text('<!DOCTYPE html><body style="margin: 0">')
            self.driver.get(page.as_uri())
            self.driver.set_script_timeout(240)
        except BaseException as error:
            self.quit()
            if isinstance(error, WebDriverException):
                raise EnvError(f"{options.binary_location} did not start under {driver}: {error.msg}") from None
            raise
        atexit.register(self.quit)

    def run(self, script: str, *arguments: Any) -> Any:
        return self.driver.execute_script(script, *arguments)

    def devtools(self, command: str, **parameters: Any) -> Any:
        return self.driver.execute_cdp_cmd(command, parameters)

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.quit()

    def quit(self) -> None:
        """By force: a polite end would wait for a browser that hangs, and its profile is thrown away."""
        atexit.unregister(self.quit)
        Browser._shared = None
        if self.guard:
            self.guard.fire()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
