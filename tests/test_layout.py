"""Who may import whom, and that each folder says what its job is."""

import ast
import importlib.util

import pytest
from support import ROOT

FOLDERS = {
    "gpu_algos": "algos",
    "gpu_benchmark": "benchmark",
    "gpu_buffers": "gpu_buffers",
    "gpu_envs": "envs/gpu_envs",
}
RUN = "gpu_buffers.run"
# Each of `Run`'s folders may import those before it, and the buffers and the recorder.
IN_ORDER = "messages networks stopping startup ending tasks parallel sources store language logs".split()
BELOW_RUN = {"gpu_buffers", "gpu_buffers.jit"}
LIBRARY = {*BELOW_RUN, RUN, *(f"{RUN}.{name}" for name in IN_ORDER), "gpu_envs"}
MAY_IMPORT = {
    "gpu_buffers": set(),
    "gpu_buffers.jit": set(),
    "gpu_envs": set(),
    **{f"{RUN}.{name}": BELOW_RUN | {f"{RUN}.{x}" for x in IN_ORDER[:n]} for n, name in enumerate(IN_ORDER)},
    RUN: LIBRARY,
    "gpu_algos": {"gpu_buffers", RUN, f"{RUN}.networks", "gpu_envs", "gpu_algos.parts"},
    "gpu_algos.stored": LIBRARY | {"gpu_algos"},
    "gpu_algos.parts": LIBRARY | {"gpu_algos.stored"},
    "gpu_benchmark": LIBRARY | {"gpu_algos", "gpu_algos.parts", "gpu_algos.stored"},
    "gpu_benchmark.studies": LIBRARY | {"gpu_algos", "gpu_algos.parts", "gpu_algos.stored", "gpu_benchmark"},
}
# To tell whether a script is today's, it reads the shipped ones' text.
EXCEPTIONS = {(f"{RUN}.store.upgrade", "gpu_algos")}
# An opponent may be a stored run, whose policy only its script can build.
EXCEPTIONS |= {(f"{RUN}.opponents.loading", "gpu_algos.stored.policy.stored_policy")}
MODULES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in FOLDERS.items()
    for path in sorted((ROOT / folder).rglob("*.py"))
    if not (path.parent / "tasks.jsonl").exists()  # an example to copy, and no package
}


def layer_of(module):
    return max((layer for layer in MAY_IMPORT if f"{module}.".startswith(f"{layer}.")), key=len, default=None)


def imported_by(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def forbidden_imports(module, source):
    allowed = {None, layer_of(module), *MAY_IMPORT[layer_of(module)]}
    names = (name for name in imported_by(module, source) if (module, name) not in EXCEPTIONS)
    return [name for name in names if layer_of(name) not in allowed]


def test_each_folder_imports_only_what_is_below_it():
    found = {module: forbidden_imports(module, path.read_text()) for module, path in MODULES.items()}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("module", "line"),
    [
        (f"{RUN}.store.folder", "from ..run import Run"),
        (f"{RUN}.networks.layers", "from ..store import folder"),
        ("gpu_buffers.jit.closure", "from .. import ReplayBuffer"),
        ("gpu_envs.registry", "import gpu_buffers"),
        ("gpu_benchmark.cli", "from .studies import manual"),
    ],
)
def test_an_import_from_above_is_found(module, line):
    assert forbidden_imports(module, line)


def test_no_script_imports_another():
    scripts = {module for module in MODULES if module.endswith("_gpu")}
    for module in scripts:
        names = imported_by(module, MODULES[module].read_text())
        assert not scripts & {".".join(name.split(".")[:2]) for name in names}


def test_each_folder_has_a_sentence_for_its_job_and_about_a_dozen_files():
    for folder in {path.parent for path in MODULES.values()}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text())), folder
        assert len(list(folder.glob("[!_]*.py"))) <= 14 or folder == ROOT / "algos", folder


def test_no_folder_of_tests_passes_for_a_package_that_is_not_installed():
    """pytest puts their parents on the path, where a folder named jax would be imported as an empty jax."""
    imported = {
        name.split(".")[0] for module, path in MODULES.items() for name in imported_by(module, path.read_text())
    }
    assert "jax" in imported and not imported & {path.parent.name for path in (ROOT / "tests").rglob("test_*.py")}
