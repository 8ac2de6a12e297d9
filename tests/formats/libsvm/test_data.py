import gzip
import io
import os

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from widemargin.formats.files import FormatError
from widemargin.formats.libsvm import parser
from widemargin.formats.libsvm.data import read_batches, read_libsvm

CLEAN_TEXT = "+1 1:0.5 3:-2e-1\n-1\n2.5 2:7 4:.25\n"
ROWS = [[0.5, 0, -0.2, 0], [0, 0, 0, 0], [0, 7, 0, 0.25]]


def read_content(content, **options):
    return read_libsvm(io.BytesIO(content.encode() if type(content) is str else content), **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TEXT,
        CLEAN_TEXT.rstrip(),
        CLEAN_TEXT + "\n \n",
        CLEAN_TEXT.replace("\n", "\r\n"),
        CLEAN_TEXT.replace("\n", "\r"),
        CLEAN_TEXT.replace("\n", " \t \n"),
        CLEAN_TEXT.replace(" ", "\t"),
        CLEAN_TEXT.replace(" ", "   ").replace(":", ": "),
        " " + CLEAN_TEXT,
        "# made by: é\n" + CLEAN_TEXT.replace("\n", " # 9:9\n"),
        CLEAN_TEXT.encode("utf-8-sig"),
        CLEAN_TEXT.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_encoding_and_whitespace_do_not_change_the_rows(content):
    X, y = read_content(content)
    assert X.toarray().tolist() == ROWS
    assert y.tolist() == [1, -1, 2.5]


@pytest.mark.parametrize("zero_based", [False, True])
def test_batches_match_scikit_learn(zero_based, tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "BATCH_CHARACTERS", 100)
    rng = np.random.default_rng(0)
    path = tmp_path / "data"
    X = sp.csr_matrix(rng.standard_cauchy((200, 9)) ** 9 * (rng.random((200, 9)) < 0.2))
    dump_svmlight_file(X, rng.normal(size=200), str(path), zero_based=zero_based)
    expected, labels = load_svmlight_file(path, zero_based=zero_based)
    actual, y = read_libsvm(path, zero_based=zero_based)
    assert_array_equal(actual.toarray(), expected.toarray())
    assert_array_equal(y, labels)
    batches = [X for X, _ in read_batches(path, n_features=9, zero_based=zero_based)]
    assert len(batches) > 10
    assert_array_equal(sp.vstack(batches).toarray(), expected.toarray())


@pytest.mark.parametrize("batch", [4, 1000])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "empty"),
        ("1:2 3:4", "numeric label"),
        ("cat 1:2", "numeric label, but has 'cat'"),
        ("1e999 1:2", "numeric label"),
        ("1 2:1 2:1", "2 comes after 2"),
        ("1 3:1 2:1", "2 comes after 3"),
        ("1 0:1", "zero_based"),
        ("1 -1:1", "index:value"),
        ("1 qid:1 1:1", "index:value"),
        ("1 1:1 7", "index:value"),
        ("1 1:", "finite number"),
        ("1 1:0,5", "finite number"),
        ("1 1:nan", "finite number"),
        ("1 1:1e999", "finite number"),
        ("1 99999999999:1", "above 2147483647"),
    ],
)
def test_error_names_the_line_and_the_cause(line, cause, batch, monkeypatch):
    monkeypatch.setattr(parser, "BATCH_CHARACTERS", batch)
    with pytest.raises(FormatError, match=f"Wrong input format at line 5 of .*{cause}"):
        read_content(f"# note\n{CLEAN_TEXT}{line}\n{CLEAN_TEXT}")


def test_non_data_files_raise(monkeypatch):
    with pytest.raises(FormatError, match="no rows"):
        read_content("\n")
    with pytest.raises(FormatError, match="compressed"):
        read_content(gzip.compress(CLEAN_TEXT.encode(), mtime=0))
    with pytest.raises(FormatError, match="n_features must be at least 4"):
        read_content(CLEAN_TEXT, n_features=3)
    monkeypatch.setattr(parser, "MAX_LINE_LENGTH", 2**20)
    with pytest.raises(FormatError, match=r"line 4 .*longer than 1 MB"):
        read_content(CLEAN_TEXT + "1" * 2**22)


def test_large_index_allocates_no_dense_array():
    assert read_content("1 2147483647:1\n")[0].shape == (1, 2**31 - 1)


def test_caller_file_stays_open():
    file = io.BytesIO(CLEAN_TEXT.encode())
    read_libsvm(file)
    assert not file.closed


def test_fuzzed_text_raises_or_parses_exactly():
    rng = np.random.default_rng(0)
    accepted_count = 0
    alphabet = b"0123456789 :.e-+\n\r\t#x\0\xff"
    for _ in range(1500 * int(os.environ.get("WIDEMARGIN_FUZZ", 1))):
        content = bytearray(CLEAN_TEXT.encode())
        for index in rng.integers(2, len(content), size=rng.integers(1, 4)):
            content[index : index + rng.integers(2)] = [alphabet[rng.integers(len(alphabet))]]
        try:
            X, y = read_content(bytes(content))
        except FormatError:
            continue
        lines = [line.split(b"#")[0].replace(b":", b" ").split() for line in content.splitlines()]
        rows = [list(map(float, line)) for line in lines if line]
        assert y.tolist() == [row[0] for row in rows]
        assert (X.indices + 1).tolist() == [index for row in rows for index in row[1::2]]
        assert X.data.tolist() == [value for row in rows for value in row[2::2]]
        accepted_count += 1
    assert accepted_count > 100


def test_numbers_round_as_python_float_does():
    rng = np.random.default_rng(0)
    values = rng.normal(size=4000) * 10.0 ** rng.integers(-30, 30, 4000)
    tokens = [f"{value:.{k % 21}{'efG'[k // 21 % 3]}}" for k, value in enumerate(values)]
    tokens += [
        "9007199254740993",
        "9007199254740991e22",
        "1e23",
        "5e-324",
        "0e99999999999999999999",
    ]
    tokens += ["-0", "1.", "0." + "0" * 400 + "1e401"]
    X, y = read_content("".join(f"{token} 0000000000000000000001:{token}\n" for token in tokens))
    assert y.tobytes() == X.data.tobytes() == np.array(list(map(float, tokens))).tobytes()
