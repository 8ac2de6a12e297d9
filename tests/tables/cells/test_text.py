from widemargin.tables.cells.text import normalize_category, normalize_name


def test_spellings_of_one_category_have_one_key():
    assert {normalize_category(cell) for cell in ("Café", " CAFÉ. ", "cafe\u0301")} == {"café"}
    assert {normalize_category(cell) for cell in ("7", "7.0", "007", "7,0", 7, 7.0)} == {"7"}
    assert normalize_category("12345678901234567890") != normalize_category("12345678901234567891")


def test_exact_codes_keep_significant_zeros():
    cells = ("7", "7.0", "+7", 7.0, "07", "1.1", "1,1", "1.10")
    assert {normalize_category(c, exact_codes=True) for c in cells} == {"7", "07", "1.1", "1.10"}


def test_spellings_of_one_name_have_one_key():
    assert len(set(map(normalize_name, ("Petal Width", "petal_width", "petalWidth ")))) == 1
    assert len(set(map(normalize_name, ("cost", "cost %", "cost $")))) == 3
