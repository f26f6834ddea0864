"""Files as people save them give the clean table, or a message that names the cause."""

import pandas as pd
import pytest

from ptxexpr.errors import DataError
from ptxexpr.search.table import Notation, read_table

CLEAN = "m,M,T\n0.5,1200,-3.25\n1.75,870,4\n2,15,1e-3\n"
COLUMNS = {"M": [1200, 870, 15], "m": [0.5, 1.75, 2]}
TARGET = [-3.25, 4, 0.001]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    """Reads text, bytes or a frame from a file, and gives the table and the notes."""

    def call(content, target="T", name="data.csv", *, weights=None, ignore=(), labels=False, **how):
        path, notes = tmp_path / name, []
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        roles = {"weights": weights, "ignore": ignore, "has_labels": labels}
        table = read_table(path, target, **roles, notation=Notation(**how), note=notes.append)
        return table, "\n".join(notes)

    return call


def with_column(name, *cells):
    lines = zip(CLEAN.splitlines(), [name, *cells], strict=True)
    return "".join(f"{line},{cell}\n" for line, cell in lines)


@pytest.mark.parametrize(
    ("content", "options", "note"),
    [
        (CLEAN, {}, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n", 2), {}, ""),
        (CLEAN.replace(",", "\t"), {}, ""),
        (CLEAN.replace(",", " , ").replace("-3", "−3"), {}, ""),
        (CLEAN.replace("\n", "\n\n  \n,,\n"), {}, ""),
        (CLEAN.replace("\n", ",\n"), {}, ""),
        (CLEAN.replace("T", " t "), {}, ""),
        (EUROPEAN, {}, ""),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, ""),
        ("T,M,m\n-3.25,1200,.5\n4.,870,1.75\n1E-03,+15,2", {}, ""),
        ("Orbits,,\n,,\n" + CLEAN, {}, "left out 1 row above the header"),
        ("# Orbits\n# 2024\n" + CLEAN, {"separator": ","}, "left out 2 rows above the header"),
        (with_column("who", "Ann", '"B,\nb"', "S3"), {}, "left out the text columns: 'who'"),
        (with_column("spare", "", "NA", ""), {}, "left out the empty columns: 'spare'"),
        (with_column("day", *["2024-01-02"] * 3), {"ignore": ["DAY"]}, ""),
        (pd.DataFrame(COLUMNS | {"T": TARGET}).to_csv(), {}, "left out the first column, which"),
        (CLEAN + "#N/A,1,2\n1,2\n", {}, "left out 2 of 5 rows, for gaps in 'm', 'T': rows 4, 5"),
        (pd.DataFrame(COLUMNS | {"T": TARGET}, index=[7, 3, 5]), {"name": "a.PARQUET"}, ""),
        (
            pd.DataFrame(COLUMNS | {"T": TARGET, "who": list("abc")}).set_index("m"),
            {"name": "a.parquet"},
            "left out the text columns: 'who'",
        ),
    ],
)
def test_the_same_table_in_other_forms(read, content, options, note):
    table, notes = read(content, **options)
    assert list(table.X.to_dict("list").items()) == list(COLUMNS.items())
    assert table.y.tolist() == TARGET
    assert notes.startswith(note) and bool(notes) == bool(note)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("m,T\n", {}, "no rows under the header"),
        ("mass,Period\n1,2", {"target": "Periode"}, "did you mean 'Period'"),
        ("1,2\n3,4", {}, "no column is named 'T'; the first row reads as '1', '2'"),
        ("Orbits\n" + CLEAN, {}, "If that is a title .* pass --separator"),
        ("Mass,mass,x\n1,2,3", {"target": "MASS"}, "any of the columns 'Mass', 'mass'"),
        ("m,m,T\n1,2,3", {}, "several columns are named 'm'"),
        ("m,T\n0,1,2\n1,3,4", {"separator": ","}, "column 3 has no name, but holds '2' in row 1"),
        ('m,T\n1,2\n"3,4\n5,6\n', {}, "quote"),
        ('m,T,note\n1,2,a\n2,4,"\n3,6,"\n4,8,b\n', {}, "row 2 holds what looks like another row"),
        (CLEAN.replace("1200", '"1,200"'), {}, "'1,200' in row 1 of 'M' .* thousands"),
        (EUROPEAN.replace("1200", "1.200"), {}, "'1.200' in row 1 of 'M' .* decimal mark is ','"),
        ("m;T\n1.200;3\n870;4", {}, "'1.200' in row 1 of 'm' could have a decimal mark or a"),
        ('m,T\n"1,200",3\n870,4', {}, "'1,200' in row 1 of 'm' could have a decimal mark or a"),
        (CLEAN + "#DIV/0!,1,2\n", {}, "'#DIV/0!' in row 4 of 'm' is not a finite number"),
        (CLEAN + "1,1e999,2\n", {}, "'1e999' in row 4 of 'M' is not a finite number"),
        (with_column("cost", "$3", "$4", "$5"), {}, r"'\$3' in row 1 of 'cost' .* --ignore"),
        (with_column("n", "３", "４", "５"), {}, "'３' in row 1 of 'n'"),
        ("m,T\n1,a\n2,b", {}, "'T' is text; to classify two labels, pass --loss log_loss"),
        ("m,T\n1,\n2,", {}, "'T' is empty"),
        ("m,T\n1,\n,2", {}, "every row has a gap"),
        ("m,T\na,1\nb,2", {}, "no column of numbers"),
        (CLEAN, {"weights": "t"}, "must name different columns"),
        (CLEAN, {"ignore": ["q"]}, "no column is named 'q'"),
        ("µ,T\n1,2".encode("cp1252"), {}, "not text in utf-8.*--encoding"),
        (CLEAN, {"encoding": "klingon"}, "not a known encoding"),
        (CLEAN, {"name": "a.parquet"}, "cannot be read as Parquet"),
    ],
)
def test_a_message_names_the_cause(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("content", "options", "first"),
    [
        ("m,T\n1.200,3\n870,4", {}, 1.2),
        ("m;T\n1,200;3\n870;0,5", {}, 1.2),
        ("m;T\n1,200;3\n870;4", {"decimal": ","}, 1.2),
        ("m\tT\n1.200\t3\n870\t4", {"decimal": "."}, 1.2),
        ("m,T\n0.30000000000000004,3", {}, 0.1 + 0.2),
    ],
)
def test_numbers_whose_mark_is_known(read, content, options, first):
    assert read(content, **options)[0].X["m"].iloc[0] == first


def test_weights_and_labels(read):
    table, _ = read("w,x,T\n1,5,<=50K\n2,6,\n3,7,>50K", weights="W", labels=True)
    assert table.X.to_dict("list") == {"x": [5, 7]}
    assert (table.y.tolist(), table.weights.tolist()) == (["<=50K", ">50K"], [1, 3])


def test_a_path_is_no_glob(read):
    read("m,T\n9,9", name="data1.csv")
    assert read(CLEAN, name="data[1].csv")[0].y.tolist() == TARGET
