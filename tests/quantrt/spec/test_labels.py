"""Label files as tools and people write them."""

import random

import pytest

from quantrt.errors import InputError
from quantrt.spec.labels import read_labels

NAMES = ["cat", "traffic light", "œuf"]
FILES = [
    ("a.names", "# my classes\ncat\n\ntraffic light\nœuf\n"),
    ("a.txt", "0 cat\n1 traffic light\n2 œuf"),
    ("a.txt", "0: cat\n2: œuf\n1: traffic light"),
    ("a.txt", "0\tcat\n1\ttraffic light\n2\tœuf"),
    ("a.txt", "{0: 'cat',\n 1: 'traffic light',\n 2: 'œuf'}"),
    ("a.txt", "cat;traffic light;œuf;"),
    ("a.txt", '"cat"\n"traffic light"\n"œuf"'),
    ("synset.txt", "n01440764 cat\nn01443537 traffic light\nn01484850 œuf"),
    ("a.json", '["cat", "traffic light", "œuf"]'),
    ("a.json", '{"cat": 0, "œuf": 2, "traffic light": 1}'),
    ("config.json", '{"id2label": {"2": "œuf", "0": "cat", "1": "traffic light"}}'),
    ("a.csv", "name;id\ncat;0\ntraffic light;1\nœuf;2\n;"),
    ("a.csv", 'sep=,\nMy classes\nid,name\n0,cat\n1,"traffic light"\n2,œuf'),
    ("a.csv", 'id,name\n0.0,cat\n1.0,"traffic\nlight"\n2.0,œuf'),
    ("a.csv", "cat\ntraffic light\nœuf"),
    ("data.yaml", "nc: 3\nnames: ['cat', traffic light,\n  \"œuf\"]  # classes\nval: x"),
    ("data.yaml", "names:\n  0: cat\n  1: traffic light # lit\n  2: œuf\nval: x"),
    ("data.yaml", "nc:\xa03\nnames:\n\t0: cat\n\t1: traffic light\n\t2: œuf"),
    ("data.yml", "names:\n- cat\n- 'traffic light'\n- œuf\n"),
]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_labels(name, tmp_path)

    return read


@pytest.mark.parametrize(("name", "text"), FILES)
def test_each_form_gives_the_same_names(read, name, text):
    assert read(name, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["20 km/h", "30 km/h"],
        ["0", "1", "2"],
        ["tench, Tinca", "goldfish"],
        ["#1", "#2"],
        ["A", "#", ",", ";", "B"],
    ],
)
def test_names_that_look_like_something_else_stay(read, names):
    assert read("a.txt", "\n".join(names)) == names


def test_quotes_or_colons_settle_an_ambiguous_file(read):
    assert read("a.txt", '"0 degrees"\n"90 degrees"') == ["0 degrees", "90 degrees"]
    assert read("a.txt", "0: left\n1: left\n2: right") == ["left", "left", "right"]
    assert read("a.txt", '# signs\nA\n"#"') == ["A", "#"]


def test_ids_are_kept_and_gaps_are_named_by_their_numbers(read):
    assert read("a.txt", "1 person\n3 car") == ["0", "person", "2", "car"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "0 cat\n0 dog", "id 0 comes twice"),
        ("a.txt", "0 fingers\n1 finger\n2 fingers", "'2 fingers', the number may be a class id or a part"),
        ("a.txt", "0 north\n90 east\n180 south", "may be a class id or a part"),
        ("a.txt", "# signs\nA\n#\nB", "line 3 is '#'"),
        ("a.json", '{"999999999": "cat"}', "not from 0 to"),
        ("a.csv", "cat,red,1\ndog,blue,2", "columns"),
        ("a.csv", "id,name\n0,\n1,", "lacks its id or its name"),
        ("a.yaml", "nc: 2", "no list under"),
        ("a.pbtxt", "item { id: 1 name: 'cat' }", "count from 0 or 1"),
    ],
)
def test_an_unclear_file_is_refused(read, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(name, text)


def test_a_damaged_file_gives_names_or_an_input_error(read):
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        name, text = rng.choice(FILES)
        start = rng.randrange(len(text))
        try:
            labels = read(
                name, text[:start] + rng.choice("\n\"',;:[]{}#-0\0") + text[start + rng.randrange(6) :]
            )
        except InputError:
            refused += 1
        else:
            assert labels and all(isinstance(label, str) and label.strip() for label in labels)
    assert 50 < refused < 950
