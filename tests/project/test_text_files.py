import pytest

from tokenleap.files import decode_text, replacing

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "byte-order mark"])
def test_text_is_read_in_any_unicode_encoding_with_any_line_ends(encoding, mark):
    assert decode_text(f"{mark}é一\r\ntwo\rthree 🙂\n".encode(encoding)) == "é一\ntwo\nthree 🙂\n"
    assert decode_text(f"{mark}a".encode(encoding)) == "a"
    assert decode_text(mark.encode(encoding)) == ""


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
