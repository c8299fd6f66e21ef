import inspect
import re
from pathlib import Path

import pytest

import h5feed
from h5feed_protocol import addresses, host
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Definition
from h5feed_server.config.load import defined, load, server_settings
from h5feed_server.config.model import DatasetConfig, FieldConfig, ServerConfig
from h5feed_server.config.sizes import parse_size, setting
from h5feed_server.store.finding import find_files

PLAIN = """\
[server]
listen = ["ipc://feed.sock", "tcp://127.0.0.1:7555"]
memory = "8GiB"

[datasets.train]
files = "données 2024/train-*.h5"
fields = { x = "images", y = "labels" }
"""

TWO_DATASETS = """\
# A comment with [datasets.x] and, window = 3, in it.
[datasets.train]
files = [
  "a=1.h5",
  "b=2.h5",
]
fields = { x = "images", window = "w" }
window = 4

[datasets.x]
files = "c.h5"
"""


@pytest.fixture
def loaded(tmp_path):
    def loaded(text, flags=None):
        path = tmp_path / "feed.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load([path], flags)

    return loaded


@pytest.fixture
def refusal(loaded):
    def refusal(text, flags=None):
        with pytest.raises(ConfigError) as caught:
            loaded(text, flags)
        return str(caught.value)

    return refusal


def test_a_config_gives_resolved_values(loaded, tmp_path):
    config = loaded(PLAIN)
    assert list(map(str, config.server.listen)) == [
        f"ipc://{tmp_path}/feed.sock",
        "tcp://127.0.0.1:7555",
    ]
    assert (config.server.memory, config.server.socket_mode) == (8 << 30, 0o600)
    train = config.datasets["train"]
    assert train.folder == tmp_path
    assert train.config.fields == {"x": FieldConfig("images"), "y": FieldConfig("labels")}


def test_the_defaults_follow_the_host():
    server = server_settings({})
    assert server.listen == (addresses.default(),)
    assert (server.workers, server.memory) == (host.usable_cores(), host.usable_memory() // 2)


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", " \t\r\n").rstrip().encode("utf-8-sig"),
    ],
    ids=["windows", "classic-mac", "byte-order-mark", "all-at-once"],
)
def test_the_way_a_config_is_saved_does_not_matter(loaded, saved):
    assert loaded(saved) == loaded(PLAIN)


def test_another_encoding_is_named_with_its_line(refusal):
    assert "line 6: the text is not UTF-8" in refusal(PLAIN.encode("cp1252"))
    assert "line 1: the text is not UTF-8" in refusal(PLAIN.encode("utf-16"))


def test_paths_may_have_spaces_accents_and_a_tilde(loaded, tmp_path, monkeypatch):
    home = tmp_path / "my home"
    for folder in (home, tmp_path / "données 2024"):
        folder.mkdir()
        (folder / "train-1.h5").touch()
    monkeypatch.setenv("HOME", str(home))
    text = PLAIN.replace("[server]", '[server]\ntoken_file = "~/secret"')
    (home / "feed.toml").write_text(text + '[datasets.home]\nfiles = "~/*.h5"')
    assert load([Path("~/feed.toml")]).server.token_file == home / "secret"
    datasets = loaded((home / "feed.toml").read_text()).datasets.values()
    assert [find_files(one.config.files, one.folder) for one in datasets] == [
        [str(tmp_path / "données 2024/train-1.h5")],
        [str(home / "train-1.h5")],
    ]


def test_a_tilde_before_no_known_user_is_a_missing_file():
    with pytest.raises(ConfigError, match="cannot read the config"):
        load([Path("~no-such-user/feed.toml")])


@pytest.mark.parametrize(
    "typed", ["8G", "8 GB", "8GiB", "8g", "8Gi", " 8 gib ", "8\u00a0GB", "8192M", "8.0G", 8 << 30]
)
def test_sizes_are_read_as_people_type_them(typed):
    assert parse_size(typed) == 8 << 30


@pytest.mark.parametrize("typed", [8, "8", "1,5 GB", "-8G", "8 gigs", "", "50%", True, "9999999T"])
def test_an_unclear_size_is_refused_with_an_example(typed):
    with pytest.raises(ValueError, match="8GiB"):
        parse_size(typed)


@pytest.mark.parametrize("size", [1, 1 << 20, (1 << 20) + 1, 10 << 30, (10 << 30) + 1])
def test_a_suggested_setting_is_enough(size):
    assert size <= parse_size(setting(size).strip('"')) < size * 1.1 + (1 << 20)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[dataset.a]", 'did you mean "datasets"?'),
        ("[server]\nworker = 2", 'did you mean "workers"?'),
        ("[datasets.a]\nfile = 'a'", 'did you mean "files"?'),
        ("[datasets.a]\nFILES = 'a'", 'did you mean "files"?'),
        ("[datasets.a]\nfiles = 'a'\nfields.x = { atr = 'b' }", 'did you mean "attr"?'),
        ("[datasets.a]\nfiles = 'a'\nmemory = '8G'", "it belongs in [server]"),
        ("[datasets.a]\nfiles = 'a'\ndtype = 'f4'", "it belongs in a field's table"),
        ("[datasets.a]\nfiles = 'a'\nzzz = 1", 'choose from "files", "items"'),
    ],
)
def test_an_unknown_key_names_the_nearest(refusal, text, advice):
    message = refusal(text + "\n[datasets.good]\nfiles = 'a'")
    assert advice in message
    assert f"line {len(text.splitlines())}: " in message


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("added", "line", "cause"),
    [
        ("window = 0", 12, "datasets.x.window"),
        ("window = '3'", 12, "expected `int`"),
        ("\n\nsample = 'rows'", 14, 'expected "row" or "item"'),
        ("crop = [\n4,\n-1]", 12, "datasets.x.crop"),
        ("shuffle_buffer = 4", 12, "give a unit"),
        ("shuffle_buffer = 4GiB", 12, "straight quotes"),
        ("items = “/data”", 12, "straight quotes"),
        ('items = "C:\\data"', 12, "backslashes"),
        ("window =\u00a03", 12, "=\\xa03`; replace the unusual space"),
        ("```", 12, "Markdown fence"),
        ("fields.a.static = True", 12, "lower case"),
        ("files = 'again.h5'", 12, "only once"),
        ("transform = 'augment.py'", 12, "module:function"),
        ("fields.a = 'a'\nfields.b = { select = '1:2:0' }", 13, "step of zero"),
        ("fields = ['a/v', 'b/v']", 12, "two paths end alike"),
        ("fields = ['/']", 12, "a field's name"),
        ("fields.a = { dtype = 'object' }", 12, "number types"),
        ("window_pad = [1, 1]", 10, "window_pad needs a window"),
        ("crop = [4]\ncrop_stride = [5]", 10, "gaps"),
        ("[datasets.y]\nwindow = 2", 12, "add the key `files`"),
        ("[datasets.'']\nfiles = 'a'", 12, "a dataset's name"),
        ("[server]\nlisten = 'localhost:7555'", 13, "tcp://host:port"),
        ("[server]\nmetrics = '9555'", 13, "host:port"),
        ("[server]\nsocket_mode = 0o660", 13, "lets the owner in"),
    ],
)
def test_an_error_names_its_line_and_its_cause(refusal, added, line, cause, line_end):
    message = refusal(f"{TWO_DATASETS}{added}\n".replace("\n", line_end))
    assert f"line {line}:" in message or f"line {line}," in message
    assert cause in message


def test_a_key_cannot_drive_the_terminal(refusal):
    assert "\x1b" not in refusal('[datasets."\\u001b[2J"]\n"\\u001b[31m" = 1')


@pytest.mark.parametrize("text", ["", "[server]", "datasets = 3", "a = " + "[" * 5000])
def test_what_is_no_config_is_refused(refusal, text):
    assert "feed.toml" in refusal(text)


def test_shorthands_mean_what_they_stand_for(loaded):
    short = "files = 'a'\nitems = '/g'\ncrop = [8]\ncrop_stride = 4\nfields = ['g/x']"
    long = "files = ['a']\nitems = ['/g']\ncrop = [8]\ncrop_stride = [4]\nfields.x.path = 'g/x'"
    assert loaded(f"[datasets.a]\n{short}") == loaded(f"[datasets.a]\n{long}")


def test_flags_override_the_file_and_start_from_the_working_folder(loaded, refusal):
    server = loaded(
        PLAIN, {"memory": "1G", "token_file": "t", "listen": [], "workers": None}
    ).server
    assert (server.memory, server.token_file, len(server.listen)) == (1 << 30, Path.cwd() / "t", 2)
    assert "line" not in refusal(PLAIN, {"memory": "lots"})


def test_bare_files_are_datasets_named_by_their_stems(tmp_path):
    assert list(load([tmp_path / "a.h5", tmp_path / "b.hdf5"]).datasets) == ["a", "b"]
    with pytest.raises(ConfigError, match='both be the dataset "a"'):
        load([tmp_path / "a.h5", tmp_path / "other/a.h5"])
    with pytest.raises(ConfigError, match="one config file"):
        load([tmp_path / "a.h5", tmp_path / "feed.toml"])


def test_the_arguments_of_open_are_checked_like_a_table(loaded, tmp_path):
    keys = {"files": "a.h5", "fields": ["x"], "window": 3, "shuffle_buffer": "1G"}
    table = "[datasets.a]\nfiles = 'a.h5'\nfields = ['x']\nwindow = 3\nshuffle_buffer = '1G'"
    assert defined(Definition(keys, str(tmp_path))) == loaded(table).datasets["a"]
    with pytest.raises(ConfigError, match='did you mean "window"'):
        defined(Definition({"files": "a.h5", "windows": 3}, "/"))


def test_the_reference_has_every_key_and_a_valid_example(loaded):
    page = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| Key \|.*?\n\n", page, re.MULTILINE | re.DOTALL)
    first_cells = [" ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)) for table in tables]
    documented = [set(re.findall(r"\w+", cells)) for cells in first_cells]
    kinds = ServerConfig, DatasetConfig, FieldConfig
    assert documented == [set(kind.__struct_fields__) for kind in kinds]
    assert list(loaded(re.search(r"```toml\n([^`]*)", page)[1]).datasets) == ["train", "demos"]


def test_a_bare_number_is_no_crop(refusal):
    assert "[32, 32, 32] for a cube" in refusal("[datasets.a]\nfiles = 'a'\ncrop = 32")


def test_every_argument_of_the_loader_is_sent_there():
    for key in inspect.signature(h5feed.Loader).parameters.keys() - {"dataset", "fields"}:
        with pytest.raises(ConfigError, match=f"{key}: .*belongs to the Loader"):
            defined(Definition({"files": "a.h5", key: 3}, "/"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": "feed.toml"}, "is a config.*not in a list"),
        ({"files": "a.h5", "max_clients": 3}, "max_clients .*open takes only workers, memory"),
    ],
)
def test_open_sends_what_is_a_daemons_to_serve(keys, message):
    with pytest.raises(ConfigError, match=message):
        defined(Definition(keys, "/"))


@pytest.mark.parametrize(
    ("files", "name"),
    [("a.h5", "a"), ("vols/*.h5", "vols"), ("vols/**/*.h5", "vols"), ("x/train-*.h5", "train")],
)
def test_an_opened_dataset_has_a_readable_name(files, name):
    assert defined(Definition({"files": files}, "/")).name == name
