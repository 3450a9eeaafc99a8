"""Pages that work only under real input, or only once they have settled."""

from pathlib import Path

from web_support import browser, elements, in_browser, site  # noqa: F401

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs.errors import closing

pytestmark = in_browser
DONE, CLICK = "top.done = event.isTrusted", 'click "Go"'
WIDGETS = {
    "keys": (
        f"<input title=Find onkeyup=\"if (value === 'Aé 1' && event.keyCode === 13) {DONE}\">",
        ['type "Find" "Aé 1\\n"'],
    ),
    "escape": (f"<input name=q onkeydown=\"if (event.key === 'Escape') {DONE}\">", ["click 1", "press Escape"]),
    "blur": (f'<input name=q onblur="{DONE}"><button>Go</button>', ["type 1 x", CLICK]),
    "one_change": (
        '<input value=old onchange="top.n = (top.n ?? 0) + 1"><button onclick="done = n === 1">Go</button>',
        ['type 1 ""', CLICK],
    ),
    "date": ("<input type=date oninput=\"done = value === '2020-02-03'\">", ["type 1 2020-02-03"]),
    "pointer": (f'<div onpointerdown="{DONE}">Go</div>', [CLICK]),
    "double": (f'<p ondblclick="{DONE}">Go</p>', [CLICK, CLICK]),
    "point": ('<canvas onclick="done = event.x === 31 && event.y === 47"></canvas>', ["click 31,47"]),
    "row": (
        f'<div onclick="{DONE}" style="width: 99px">Go<b onclick="event.stopPropagation()"> not here</b></div>',
        [CLICK],
    ),
    "editable": (
        "<p id=n>Note</p><div contenteditable aria-labelledby=n oninput=\"done = innerText === 'new'\">old</div>",
        ['type "Note" "new"'],
    ),
    "shadow": (
        f'<div><template shadowrootmode=open><button onclick="{DONE}"><slot></slot></button></template>Go</div>',
        [CLICK],
    ),
    "frame": (
        f"<p>Above</p><iframe style='padding: 40px' srcdoc='<button onclick=\"{DONE}\">Go</button>'></iframe>",
        [CLICK],
    ),
    "module": ("<button>Go</button><script type=module src=/lib/go.js></script>", [CLICK]),
    "history": (
        "<button onclick=\"history.pushState(0, '', '/a/7'); onpopstate = () => done = true\">Go</button>",
        [CLICK, "back"],
    ),
    "slow": (
        "<script>const next = () => fetch('/lib/go.js').then(x => setTimeout(() => done = x.ok, 60))</script>"
        '<button onclick="setTimeout(next, 60)">Go</button>',
        [CLICK],
    ),
}


def test_ordinary_widgets_pass_their_check(capsys):
    tasks = [{"page": f"{name}.html", "solution": solution} for name, (_, solution) in WIDGETS.items()]
    env_id = site("", *tasks, **{name: page for name, (page, _) in WIDGETS.items()})
    Path("site/lib").mkdir()
    Path("site/lib/go.js").write_text(f"document.querySelector('button').onclick = event => {DONE}; export {{}}")
    gatherrl(["check-env", env_id])
    assert f"{len(WIDGETS)} of {len(WIDGETS)} tasks" in capsys.readouterr().out


def test_nothing_of_an_episode_reaches_the_next_or_another_copy():
    page = """<button onclick="keep(); onpagehide = keep; setInterval(keep)">Go</button><p id=p></p><script>
        const keep = () => { document.cookie = localStorage.a = sessionStorage.a = window.name = 'kept' };
        p.textContent = [document.cookie, localStorage.a, sessionStorage.a, window.name].join('/')</script>
        <a href=index.html?again>On</a>"""
    with closing(gpu_envs.make_text(site(page), 2, all_forms=True)) as env:
        one, other = env.reset([0, 0])
        assert 'press "key"' in one[0].text
        env.step([CLICK, "back"])
        assert "no earlier page" in other[-1].text
        env.step(['click "On"'] * 2)
        assert [elements(each)[1] for each in (one, other)] == ['[2] text "kept/kept/kept/kept"', '[2] text "///"']
        env.step([CLICK] * 2)
        assert elements(env.reset([0])[0])[1] == '[2] text "///"'
        assert env.solutions() == [(CLICK,)]


def test_an_episode_begins_with_nothing_hovered_typed_or_scrolled():
    page = "<style>b { display: none } button:hover + b { display: block }</style><button>Go</button><b>Tip</b>"
    with closing(gpu_envs.make_text(site(page + "<input><p style='height: 900px'>"), settle_ms=40)) as env:
        (episode,) = env.reset([0])
        env.step(["type 2 x"]), env.step([CLICK])
        assert "Tip" in episode[-1].text
        env.step(["scroll down"])
        assert env.reset([0])[0][0].text == episode[0].text
