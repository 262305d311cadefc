"""A call of a script's own function is replaced only if all it does is read a launcher's variable."""

import pytest

from tests.port.porting import HEAD, INIT, after, ported

RANK = "commlayer.get_rank()"
OR = f"{RANK} if commlayer.is_launched() else"
PLAIN = "def env(key, default=0):\n    return int(os.environ.get(key, default))"
FIRST = """def env(keys, default):
    "The first that is set."
    for key in keys:
        value = int(os.environ.get(key, -1))
        if value >= 0:
            return value
    return default"""
TESTED = "def env(key, default=None):\n    text = os.getenv(key)\n    return default if text is None else int(text)"

READS = [
    (PLAIN, "env('RANK')", RANK),
    (PLAIN, "env(default=-1, key='RANK')", f"{OR} -1"),
    (PLAIN, "env('RANK', args.rank)", f"{OR} int(args.rank)"),
    (PLAIN, "env('RANK', env('SLURM_PROCID', '0'))", RANK),
    (PLAIN, "env('RANK', os.getenv('SLURM_PROCID', '-1'))", f"{OR} -1"),
    (PLAIN, "env('RANK') or 5", f"{RANK} or 5"),
    (FIRST, "env(['RANK', 'PMI_RANK'], args.rank)", f"{OR} args.rank"),
    (TESTED, "env('RANK')", f"{OR} None"),
    ("def env(key, loud=False, default=-1):\n    return int(os.getenv(key, default))", "env('RANK')", f"{OR} -1"),
    ("def env(key, loud, default=-1):\n    return int(os.getenv(key, default))", "env('RANK', True)", f"{OR} -1"),
    ("def env(key, tries=3):\n    return int(os.environ[key])", "env('RANK')", RANK),
    ("def env(key):\n    return int(os.getenv(key) or '-1')", "env('RANK')", f"{OR} -1"),
    ("def env(key):\n    if key in os.environ:\n        return int(os.environ[key])", "env('RANK')", f"{OR} None"),
]
OTHERS = [
    ("def env(key, value):\n    os.environ[key] = str(int(value))", "env('RANK', 3)"),
    ("def env(key):\n    os.environ[key] = '0'\n    return int(os.environ[key])", "env('RANK')"),
    ("def env(key):\n    return int(os.environ.pop(key))", "env('RANK')"),
    ("def env(key):\n    log(key)\n    return int(os.environ[key])", "env('RANK')"),
    ("def env(key):\n    global last\n    last = int(os.environ[key])\n    return last", "env('RANK')"),
    ("def env(key):\n    return int(os.environ[key]) + 1", "env('RANK')"),
    ("def env(key):\n    return int(os.environ[key]) == 0", "env('RANK')"),
    ("def env(key):\n    return int(os.environ['MY_' + key])", "env('RANK')"),
    ("def env(key, base=16):\n    return int(os.environ[key], base)", "env('RANK')"),
    ("def env(key, default=UNSET):\n    return int(os.getenv(key, default))", "env('RANK')"),
    (f"@traced\n{PLAIN}", "env('RANK')"),
    (f"async {PLAIN}", "env('RANK')"),
    (PLAIN, "env('RANK', prepare())"),
    (PLAIN, "env('RANK', **options)"),
    (FIRST.replace(">= 0", "> 0"), "env(['RANK'], 7)"),
    (TESTED, "env('RANK', '0')"),
]


@pytest.mark.parametrize(("function", "call", "expected"), READS)
def test_a_read_keeps_its_own_fallback(tmp_path, function, call, expected):
    text, _ = after(tmp_path, f"{function}\n{INIT}f({call})\n")
    assert text.splitlines()[-1] == f"f({expected})"


@pytest.mark.parametrize(("function", "call"), OTHERS)
def test_any_other_call_is_left_and_reported(tmp_path, function, call):
    text, report = after(tmp_path, f"{function}\n{INIT}f({call})\n")
    assert text == f"{function}\ncommlayer.init()\nf({call})"
    assert "RANK is one launcher's only" in report


def test_the_function_may_be_a_method_in_another_file(tmp_path):
    files = {
        "a.py": f"{HEAD}from lib import cluster\n{INIT}f(cluster.env('RANK', -1))\n",
        "lib.py": "from os import getenv\nclass C:\n  def env(self, k, d): return int(getenv(k, d))\ncluster = C()\n",
    }
    assert ported(tmp_path, files)[0]["a.py"] == f"commlayer.init()\nf({OR} -1)"
