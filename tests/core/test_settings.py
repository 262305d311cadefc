import codecs
from datetime import timedelta

import pytest

from commlayer import ConfigError
from commlayer.core.settings import load_settings

TOML = 'backend = "NCCL"\ntimeout = "10m"\ndevices = [2, 3]\n\n[mpi]\ncuda_aware = false\n'
YAML = "# réglages\nbackend:   NCCL  \ntimeout: 10m\ndevices: 2,3\nmpi:\n  cuda_aware: no\n"
JSON = '{"backend": " nccl ",\n "timeout": 600, "devices": "2, 3",\n "mpi": {"cuda_aware": "False"}}'
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "pasted from a web page": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(env=None, config=None, **arguments):
    return load_settings(arguments, config, env or {})


def test_defaults():
    values = {key: setting.value for key, setting in load().entries.items()}
    assert values == {
        "backend": "auto",
        "device": "auto",
        "devices": None,
        "timeout": 600,
        "check": False,
        "redirect": False,
        "profile": None,
        "timeline": None,
        "algorithm": "gradient_allreduce",
        "communication_interval": None,
        "powersgd_rank": 4,
        "powersgd_start": 10,
        "compare_replicas": True,
        "secret": None,
    }


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.YML", YAML), ("a.json", JSON)], ids=lambda v: v[:6])
def test_files_as_people_save_them(tmp_path, name, text, saved_as):
    (tmp_path / name).write_bytes(SAVED_AS[saved_as](text))
    settings = load(config=name)
    assert [settings[key] for key in ("backend", "timeout", "devices")] == ["nccl", 600, (2, 3)]
    assert settings.entries["timeout"].source == str(tmp_path / name)
    assert settings.options_of("mpi") == {"cuda_aware": False}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '[commlayer]\nBackend = "mpi"'),
        ("commlayer.toml", '[tool.commlayer]\nbackend = "mpi"'),
        ("a.yaml", "---\ncommlayer:\n  backend: mpi\n  devices:\n  mpi:\n"),
        ("a.toml", 'backend = "mpi"\n[MPI]\ncuda-aware = "auto"\n[absent]\nanything = 1'),
    ],
)
def test_other_ways_to_write_the_same(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load(config=name)["backend"] == "mpi"


def test_argument_beats_variable_beats_file(tmp_path):
    (tmp_path / "commlayer.toml").write_text('backend = "gloo"\ntimeout = 1\ncheck = true\nmpi.cuda_aware = true')
    env = {
        "COMMLAYER_BACKEND": "nccl",
        "COMMLAYER_TIMEOUT": " 2 ",
        "COMMLAYER_MPI_CUDA_AWARE": "0",
        "COMMLAYER_CHECK": "",
    }
    assert (
        load(env, backend="mpi", device=None).entries.items()
        >= {
            "backend": ("mpi", "argument"),
            "timeout": (2, "COMMLAYER_TIMEOUT"),
            "mpi.cuda_aware": (False, "COMMLAYER_MPI_CUDA_AWARE"),
            "check": (True, str(tmp_path / "commlayer.toml")),
            "device": ("auto", "default"),
            "devices": (None, "default"),
        }.items()
    )


def test_the_nearest_file_upward_is_used(tmp_path, monkeypatch):
    inner = tmp_path / "a" / "b" / "c"
    inner.mkdir(parents=True)
    monkeypatch.chdir(inner)
    (tmp_path / "commlayer.toml").write_text("timeout = 1")
    (inner / "pyproject.toml").write_text('[project]\ndependencies = ["commlayer"]')
    (inner.parent / "pyproject.toml").write_text("not even [ TOML")
    assert load()["timeout"] == 1
    (tmp_path / "a" / "pyproject.toml").write_bytes(codecs.BOM_UTF8 + b"[tool.commlayer]\r\ntimeout = 2")
    assert load()["timeout"] == 2
    (tmp_path / "a" / "commlayer.toml").write_text("timeout = 3")
    assert load()["timeout"] == 3
    assert load({"COMMLAYER_CONFIG": str(tmp_path / "commlayer.toml")})["timeout"] == 1


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(90, 90), ("90s", 90), ("1.5 min", 90), ("1h30m", 5400), ("1e3", 1000), ("10M", 600), (timedelta(hours=1), 3600)],
)
def test_timeouts(value, seconds):
    assert load(timeout=value)["timeout"] == seconds


@pytest.mark.parametrize("value", [0, -1, "-1", "soon", "10 parsecs", "1,5m", "1 30", True, float("nan"), 1e30, [1]])
def test_what_is_no_timeout(value):
    with pytest.raises(ConfigError, match="argument: timeout is"):
        load(timeout=value)


@pytest.mark.parametrize("value", [[2, 0], [2.0, 0.0], "2,0", " 2, 0 ", "[2, 0]", "2 0", "cuda:2,cuda:0"])
def test_devices(value):
    assert load(devices=value)["devices"] == (2, 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"timout": 3}, "unknown setting 'timout'. Did you mean 'timeout'"),
        ({"backend": "glo"}, "did you mean 'gloo'"),
        ({"backend": "openmpi"}, "did you mean 'mpi'"),
        ({"mpi": {"cudaaware": True}}, "Did you mean 'cuda_aware'"),
        ({"mpi": {"timeout": 3}}, "belongs at the top level"),
        ({"mpi": True}, "Use backend = 'mpi'"),
        ({"device": "GPU"}, "Use cuda for GPUs"),
        ({"device": "cuda:1"}, "expected one of auto, cpu, cuda"),
        ({"devices": "0,-1"}, "expected GPU indices"),
        ({"check": "maybe"}, "expected true or false"),
        ({"env": {"COMMLAYER_BAKEND": "mpi"}}, "Did you mean COMMLAYER_BACKEND"),
        ({"env": {"COMMLAYER_BACKEND": "ncl"}}, "COMMLAYER_BACKEND: backend is 'ncl'.* 'nccl'"),
        ({"config": "missing.toml"}, "Cannot read .*missing.toml"),
    ],
)
def test_a_mistake_names_the_nearest_right_thing(given, message):
    with pytest.raises(ConfigError, match=message):
        load(**given)


def test_other_programs_variables_are_left_alone():
    assert load({"COMMLAYER_SERVICE_HOST": "x"})["backend"] == "auto"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "timeout = 10m", "line 1.*with quotes"),
        ("a.toml", "backend = \u201cmpi\u201d", "curly quotes"),
        ("a.yaml", "mpi:\n\tcuda_aware: true", "not tabs"),
        ("a.yaml", "backend: mpi\nbackend: gloo", "'backend' is set twice"),
        ("a.json", '{"backend": "mpi", "Backend": "gloo"}', "'backend' is set twice"),
        ("a.yaml", "backend = mpi", "keys with values"),
        ("a.json", "[" * 100_000, "Cannot parse"),
        ("a.json", '{"backend": "mpi",}', "trailing commas"),
        ("a.ini", "backend = mpi", "must end in"),
        ("a.toml", "#" * 2**21, "1 MiB"),
        ("pyproject.toml", "[project]", r"no \[tool.commlayer\]"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=message) as raised:
        load(config=name)
    assert name in str(raised.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'backend = "mpi"\n[commlayer]\ntimeout = 600'),
        ("a.toml", 'Timeout = 600\n[tool.commlayer]\nbackend = "mpi"'),
        ("commlayer.toml", 'backend = "mpi"\nnote = "mine"\n[commlayer]\ntimeout = 600'),
        ("a.json", '{"backend": "mpi", "commlayer": {"timeout": 600}}'),
        ("a.yaml", "backend: mpi\ntimeout: 0600"),
        ("a.yaml", "backend: mpi\ntimeout: +0_600"),
        ("a.yaml", "backend: mpi\ntimeout: 10:00"),
    ],
)
def test_files_that_could_be_misread(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    settings = load(config=name)
    assert (settings["backend"], settings["timeout"], settings.entries["timeout"].source) == (
        "mpi",
        600,
        str(tmp_path / name),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.1\ntimeout: 5\ncommlayer: {backend: mpi}", "'timeout' is ignored.*another program's"),
        ("backend: gloo\ncommlayer: {backend: mpi}", "'backend' is ignored.*sets it too"),
    ],
)
def test_a_setting_outside_our_table_is_never_dropped_silently(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.warns(UserWarning, match=message):
        settings = load(config="a.yaml")
    assert (settings["backend"], settings["timeout"]) == ("mpi", 600)


LONG_KEYS = {
    "dotted": "a." * 20_000 + "a = 1",
    "quoted": '"=,#" . ' * 20_000 + "a = 1",
    "a table": "[" + "a." * 20_000 + "a]",
    "behind a long text": 'x = {a = """\n""", ' + "a." * 20_000 + "a = 1}",
}


@pytest.mark.parametrize("name", ["commlayer.toml", "pyproject.toml"])
@pytest.mark.parametrize("kind", LONG_KEYS)
def test_a_key_with_many_dots_is_refused(tmp_path, name, kind):
    (tmp_path / name).write_text(f"[tool.commlayer]\n{LONG_KEYS[kind]}\n")
    with pytest.raises(ConfigError, match="more than 32 dots"):
        load()


def test_dots_in_values_and_comments_do_not_count(tmp_path):
    dots = "." * 99
    text = f'# {dots}\na = \'{dots}\'\nb = """\n{dots}"""\nc = {[0.5] * 99}\n[tool.commlayer]\ntimeout = 1.5\n'
    (tmp_path / "pyproject.toml").write_text(text)
    assert load()["timeout"] == 1.5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.toml", "LONG = 1"),
        ("s.toml", "[LONG]\n[LONG]"),
        ("s.json", '{"LONG": 1, "LONG": 2}'),
        ("s.yaml", "a: *LONG"),
    ],
)
def test_an_error_quotes_little_of_a_file(tmp_path, name, text):
    (tmp_path / name).write_text(text.replace("LONG", "x" * 300_000))
    with pytest.raises(ConfigError, match=name) as error:
        load(config=name)
    assert len(str(error.value)) < 1600


def test_an_adapters_setting_with_a_training_settings_key_is_that_setting():
    assert load(bagua={"algorithm": "bytegrad"}, algorithm="bytegrad").training("bagua") == {"algorithm": "bytegrad"}
    assert load(bagua={"communication_interval": 3}).training("bagua") == {"communication_interval": 3}
    assert load(bagua={"algorithm": "bytegrad"}).training("gloo") == {}
    with pytest.raises(ConfigError, match=r"algorithm is 'half' \(argument\), but bagua.algorithm is 'bytegrad'"):
        load(bagua={"algorithm": "bytegrad"}, algorithm="half").training("bagua")
