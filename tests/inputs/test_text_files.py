import pytest
from pydantic import ValidationError

from rollmill.pipeline.errors import InputError

QUESTIONS = [
    ("cp1250", "Łucja kupiła pięć jabłek i zjadła dwa. Ile jabłek jej zostało?"),
    ("cp1250", "Řidič ujel čtyřicet kilometrů. Kolik mu ještě zbývá?"),
    ("cp1250", "Hány lába van összesen öt tyúknak és kettő őznek?"),
    ("cp1252", "Hélène achète à Noël trois gâteaux. Combien coûtent-ils?"),
    ("cp1252", "¿Cuántos años tendrá la niña mañana?"),
    ("cp1252", "Wie groß ist die Fläche für fünf Äpfel?"),
    ("cp1252", "A ticket costs £3. What do two of them cost?"),
    ("cp1252", "Tom’s field is 3 × 4 metres. What’s the area of ½ of it?"),
    ("cp1251", "Сколько будет два плюс два?"),
    ("gbk", "一加一等于几"),
    ("shift_jis", "こんにちは、テスト"),
    ("utf-8", "Łucja"),
    ("utf-8", "Is Ã© the same as é?"),
    ("utf-8", "What does <meta charset=windows-1252> do to é?"),
    ("utf-8", "Decode +AGE- and ~{<:Ky~} and \x1b$B$3\x1b(B"),
    ("utf-16-le", "Ile jabłek zostało?"),
]


@pytest.mark.parametrize(("encoding", "question"), QUESTIONS)
@pytest.mark.parametrize("rows_before", [0, 3000])
def test_the_encoding_is_detected(encoding, question, rows_before, write, fields):
    text = "prompt;answer\r\n" + "What is one and one?;2\r\n" * rows_before + f"{question};3\r\n"
    assert fields(write("tasks.csv", text.encode(encoding)))[-1]["prompt"] == question


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t.jsonl"])
@pytest.mark.parametrize("encoding", ["windows-1250", "mac-latin2", "cp852"])
def test_the_setting_decides(name, encoding, write, fields):
    text = {"t.csv": "prompt\n%s\n", "t.txt": "%s\n", "t.jsonl": '{"prompt": "%s"}\n'}[name]
    path = write(name, (text % "Ask Łukasz").encode(encoding))
    assert fields(path, encoding=encoding) == [{"prompt": "Ask Łukasz"}]


def test_a_stated_utf8_may_have_a_byte_order_mark(write, fields):
    assert fields(write("t.json", '["é"]'.encode("utf-8-sig")), encoding="UTF8") == [
        {"prompt": "é"}
    ]


def test_a_setting_that_cannot_be_right_is_refused(write, fields):
    path = write("t.csv", "prompt\ncafé\n".encode("cp1252"))
    with pytest.raises(ValidationError, match="'ansi-ish' is no encoding"):
        fields(path, encoding="ansi-ish")
    with pytest.raises(InputError, match=r"t\.csv cannot be read"):
        fields(path, encoding="utf-16")


@pytest.mark.parametrize(("rows", "options"), [(1000, {}), (1, {"encoding": "utf-8"})])
def test_a_stray_byte_costs_only_its_row(rows, options, write, fields):
    path = write("t.csv", ("prompt\n" + "été\n" * rows).encode() + b"caf\xe9\nlast\n")
    with pytest.raises(InputError, match=f"line {rows + 2}: it has bytes that do not fit"):
        fields(path, **options)
    found = [row["prompt"] for row in fields(path, skipped=[], **options)]
    assert found == ["été"] * rows + ["last"]
