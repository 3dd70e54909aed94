"""Shapes on the command line, and case files as people save them."""

import pytest

from mxfp4mm.bench.cases import Case, InputError, parse_shape, read_cases

PLAIN = "m: 4; n: 2880; k: 512; seed: 1\nm: 16; n: 64; k: 128; seed: 0\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.upper().encode(),
        PLAIN.replace(" ", "\xa0").encode(),
        PLAIN.replace("\n", " # größer; m: 1\n\n  \n").encode("cp1252"),
        b"# shapes\nseed:1;k:512;n:2880;m:4;\n\tK = 128 ; M = 16 ; N = 64",
        b'  - {"m": 4, "n": 2880, "k": 512, "seed": 1}\n16,64,128\n',
    ],
)
def test_the_same_cases_however_saved(tmp_path, content):
    (tmp_path / "cases.txt").write_bytes(content)
    assert read_cases(tmp_path / "cases.txt") == [Case(4, 2880, 512, 1), Case(16, 64, 128, 0)]


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n4,2880,512\n,,\n16,64,128\n",
        "4\t2880\t512\n16  64 128",
        '"M";"N";"K"\n"4";"2880";"512"\n16;64;128;\n',
        "k,m,n\n512,4,2880\n128,16,64\n",
    ],
)
def test_a_table_of_shapes_however_saved(tmp_path, content):
    (tmp_path / "cases.csv").write_text(content)
    assert read_cases(tmp_path / "cases.csv") == [Case(4, 2880, 512), Case(16, 64, 128)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m: 4; n: 64", "no value for k"),
        ("m: 4; n: 64; k: 100", "K must be a multiple of 64"),
        ("m: -1; n: 64; k: 64", "M must not be negative"),
        ("m: 4; M: 8; n: 64; k: 64", "m is given twice"),
        ("m: 4; n: 2,880; k: 64", "'n: 2,880' is not"),
        ("4 64", "'4 64' is not a shape; write M,N,K"),
        ("four 64 64", "'four 64 64' is not .*; write `m: 4; n: 2880"),
        ("3000000,64,64", "M must be at most"),
        (f"{10**20},64,64", "M must be at most"),
        ("m: 4; n: 64; k: 64; sead: 1", "unknown key 'sead'"),
        (f"m: 4; n: 64; k: 64; seed: {2**64}", "the seed must be"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "cases.txt").write_text(f"{PLAIN}\n{line}\n")
    with pytest.raises(InputError, match=f"cases.txt, line 4: {cause}"):
        read_cases(tmp_path / "cases.txt")


def test_an_empty_or_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        read_cases(tmp_path / "cases.txt")
    (tmp_path / "cases.txt").write_text("# nothing\n")
    with pytest.raises(InputError, match="holds no cases"):
        read_cases(tmp_path / "cases.txt")


@pytest.mark.parametrize("text", ["4,2880,512", "4, 2880, 512", "4x2880x512"])
def test_shapes(text):
    assert parse_shape(text) == Case(4, 2880, 512)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "#####"])
def test_a_spreadsheets_error_is_not_taken_for_a_comment(tmp_path, cell):
    (tmp_path / "shapes.csv").write_text(f"### no #REF! here\n4,64,64\n{cell},64,64\n")
    with pytest.raises(InputError, match=r"line 3: .* a spreadsheet's error"):
        read_cases(tmp_path / "shapes.csv")
