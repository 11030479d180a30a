import pytest

from tokenleap.files import decode_text, replacing

MARKS = pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "byte-order mark"])


@MARKS
def test_text_is_read_with_any_line_ends(mark):
    assert decode_text(f"{mark}é一\r\ntwo\rthree 🙂\n".encode()) == "é一\ntwo\nthree 🙂\n"
    assert decode_text(mark.encode()) == ""


@MARKS
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_another_unicode_encoding_is_refused_and_never_misread(encoding, mark):
    with pytest.raises(ValueError, match="save the text as UTF-8"):
        decode_text(f"{mark}plain".encode(encoding))


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_invalid_bytes_are_refused_with_their_line(mark):
    with pytest.raises(ValueError, match="line 3 is not valid UTF-8"):
        decode_text(mark + "one\ntwo\né".encode("cp1252"))


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
