import openpyxl
import pytest

from prostate_cad.errors import UserError
from prostate_cad.training.cases import Mark, find_cases
from tests.support.labelled_cases import write_cases, write_image


@pytest.fixture
def case_loader(tmp_path):
    write_cases(tmp_path, "case-01", "case-02")

    def load_cases(encoding="utf-8", **tables):
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_bytes(text.encode(encoding))
        return find_cases(tmp_path)

    return load_cases


TABLES_BY_FORMAT = {
    "plain": "case,x,y,z,significant\ncase-01,25.5,-38.511,4,1\ncase-02,,,,0\n",
    "semicolons": "case;x;y;z;significant\r\ncase-01;25,5;-38,511;4,0;WAHR\r\ncase-02;;;;FALSCH",
    "quoted commas": 'case,x,y,z,significant\ncase-01,"25,5","-38,511",4,yes\ncase-02,,,,no\n',
    "tabs": "case\tx\ty\tz\tsignificant\rcase-01\t25.5\t-38.511\t4\t1.0\rcase-02\t\t\t\t0.0\r",
    "titles": '"Marks, 2024\nsep=;\n;;\n;case;x;y;z;significant;\n\n;case-01;25.5;-38.511;4;1\n'
    ";;;;;\n;case;x;y;z;significant;\n;case-02;;;;0\nExported on Monday",
    "synonyms": 'Case ID ,Notes,"X\n(mm)",y_lps,Pos Z,csPCa?\n'
    'CASE_1 ,"a,\nb",2.55e1,\N{MINUS SIGN}38.511,4 mm,Y\ncase 2,,-,N/A,,N\n',
    "PROSTATEx": "ProxID,fid,pos,zone,ClinSig\ncase-01,1,25.5 -38.511  4,PZ,TRUE\ncase-02,1,,TZ,FALSE\n",
    "single position column": 'id,position,significant\ncase-01,"(25.5, -38.511, 4)",1\ncase-02,,0\n',
}


@pytest.mark.parametrize("table_format", TABLES_BY_FORMAT)
def test_find_cases_reads_same_labels_from_each_table_format(case_loader, table_format):
    first_case, second_case = case_loader(marks=TABLES_BY_FORMAT[table_format])
    assert first_case.marks == (Mark((25.5, -38.511, 4), True),)
    assert (first_case.significant, second_case.significant, second_case.marks) == (True, False, ())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_find_cases_reads_table_in_each_excel_encoding(case_loader, encoding):
    cases = case_loader(encoding, cases="case;isup;note\ncase-01;3;größer\ncase-02;0;\n")
    assert [case.isup for case in cases] == [3, 0]


def test_find_cases_reads_every_workbook_sheet(tmp_path):
    write_cases(tmp_path, "007")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this study"])
    sheets = {
        "Grades": [["Title"], ["Case", "Gleason", "PSA"], [7, "4+3", 6.5]],
        "Marks": [["Case", "x", "y", "z", "Significant"], [7, 1.5, 2, 3, True]],
    }
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(tmp_path / "study.xlsx")
    (tmp_path / "~$study.xlsx").write_text("Excel's lock file")
    (case,) = find_cases(tmp_path)
    assert (case.isup, case.marks) == (3, (Mark((1.5, 2, 3), True),))


@pytest.mark.parametrize(
    ("column", "cell", "field_name", "expected_value"),
    [
        ("ISUP grade", "GG2", "isup", 2),
        ("ISUP grade", "benign", "isup", 0),
        ("ISUP grade", "1, 4, N/A", "isup", 4),
        ("ISUP grade", "n/a", "significant", None),
        ("Gleason", "3 + 3", "significant", False),
        ("Gleason", "3+4=7", "isup", 2),
        ("Gleason", "7 (4+3), 3+3", "isup", 3),
        ("Gleason", "9", "isup", 5),
        ("PI-RADS", "2,5,N/A", "pirads", 5),
        ("PI-RADS", "2", "significant", None),
    ],
)
def test_find_cases_parses_clinical_grade_notation(case_loader, column, cell, field_name, expected_value):
    case, _ = case_loader(cases=f"case;{column}\ncase-01;{cell}\n")
    assert getattr(case, field_name) == expected_value


@pytest.mark.parametrize("psa", ["6,5", "1,250", "<0.1"])
def test_find_cases_accepts_table_with_only_psa_column(case_loader, psa):
    cases = case_loader(cases=f"case;PSA (ng/mL)\ncase-01;{psa}\n", grades="case,isup\ncase-01,3")
    assert [case.isup for case in cases] == [3, None]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("Title\ncase,gleason\n\ncase-01,7", r"line 4: '7' .* such as 3\+4"),
        ("case,grade\ncase-01,7", r"line 2: '7' is not an ISUP grade"),
        ("case,significant\ncase-01,maybe", r"line 2: 'maybe' .* yes or no"),
        ("case,isup,significant\ncase-01,3,no", r"line 2: 'no' contradicts ISUP 3"),
        ("case,x,y,z,isup\ncase-01,1,5,2,5,3,5,2", r"line 2: '352' is beyond the last column"),
        ("case,x,y,z,isup\ncase-01,1,,3,2", r"line 2: '1  3' is not a position"),
        ("case,x,y,z,isup\ncase-01,1,257457,3,2", r"line 2: '1 257457 3' is not a position"),
        ("case,x (RAS),y (RAS),z (RAS),isup\ncase-01,1,2,3,2", r"line 1: 'x \(RAS\)' .*LPS"),
        ("case,x,y,isup\ncase-01,1,2,2", r"line 1: 'x' is not part of a complete position"),
        ("case,x,y,z\ncase-01,1,2,3", r"line 2: .* no significance column"),
        ("case,isup,grade\ncase-01,1,2", r"line 1: 'grade' is a duplicate column"),
        ("case,isup\ncase-01,0\n,3", r"line 3: '3' has no case name"),
        ("case,isup\ncase-01,0\ncsae-01,3", r"line 3: 'csae-01' .* probably a typo"),
        ("case,isup\n4711,3", r"line 2: '4711' matches no case, nor does any other"),
        ('case,isup,note\ncase-01,0,"a\ncase-01,3,b', r"line 2: .* Check its quotes"),
        ("case,patient\ncase-01,p\ncase-01,q", r"line 3: 'q' differs .* line 2"),
        ("case-01,3", r"has no header row"),
        ("", r"has no header row"),
    ],
)
def test_find_cases_reports_line_value_and_remedy_for_invalid_table(case_loader, table, message):
    with pytest.raises(UserError, match=rf"cases\.csv,? {message}"):
        case_loader(cases=table)


def test_find_cases_matches_row_to_nfd_directory_name(tmp_path):
    write_cases(tmp_path, "Ko\N{COMBINING DIAERESIS}ln-1")
    (tmp_path / "cases.csv").write_text("case,isup\nKöln-1,2", "utf-8-sig")
    assert find_cases(tmp_path)[0].isup == 2


def test_find_cases_rejects_ambiguous_case_name(case_loader, tmp_path):
    write_cases(tmp_path, "case-001")
    with pytest.raises(UserError, match="could be case-001 or case-01"):
        case_loader(cases="case,isup\ncase-01,0\ncase-1,3")


def test_find_cases_warns_and_leaves_case_unlabelled_for_mistyped_number(case_loader, caplog):
    cases = case_loader(cases="case,isup\ncase-01,0\ncase-20,3")
    assert [case.significant for case in cases] == [False, None]
    assert "1 of 2, first at cases.csv, line 3" in caplog.text
    assert "no grade, lesion mask or labelled mark: 1 of 2" in caplog.text


def test_case_is_not_normal_with_unlabelled_finding(case_loader):
    cases = case_loader(marks="case,pos,isup\ncase-01,1 1 1,0\ncase-01,2 2 2,\ncase-02,1 1 1,\ncase-02,,4")
    assert [(case.significant, case.isup) for case in cases] == [(None, None), (True, 4)]


def test_grade_and_mask_take_precedence_over_marks(case_loader, tmp_path):
    write_image(tmp_path / "case-02" / "lesions.nii.gz")
    graded_case, segmented_case = case_loader(
        cases="case,isup\ncase-01,1", marks="case,pos,isup\ncase-01,1 1 1,3\ncase-02,1 1 1,0"
    )
    assert (graded_case.significant, graded_case.isup, graded_case.marks[0].is_significant) == (False, 1, False)
    assert segmented_case.significant is True


def test_find_cases_normalizes_patient_id_spelling(case_loader):
    cases = case_loader(cases="case,patient\ncase-01,P-07\ncase-02,p7")
    assert [case.patient for case in cases] == ["P-07", "P-07"]
