"""Saving to a pipe, a file descriptor or a symbolic link writes through it without replacing it."""

import os
import sys

import pytest

from tests.serialization.samples import get_case_booster

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX special files")


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_named_pipe_receives_the_model(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    booster = get_case_booster("squared")[:1]  # fits in the pipe's buffer
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        booster.save_model(tmp_path / name)
        assert pipe.read() == booster.save_raw()
    assert (tmp_path / name).is_fifo()


def test_anonymous_pipe_receives_the_model():
    booster = get_case_booster("squared")[:1]
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as reader:
        with open(write_descriptor, "wb"):
            booster.save_model(f"/dev/fd/{write_descriptor}")
        assert reader.read() == booster.save_raw()


def test_stdout_redirected_to_a_file_receives_the_model(capfdbinary):
    booster = get_case_booster("squared")
    booster.save_model("/dev/stdout")
    assert capfdbinary.readouterr().out == booster.save_raw()


def test_symbolic_link_is_preserved_and_its_target_is_replaced(tmp_path):
    booster = get_case_booster("squared")
    (tmp_path / "target").write_text("old")
    (tmp_path / "link").symlink_to("target")
    with open(tmp_path / "target") as old_file:
        booster.save_model(tmp_path / "link")
        assert old_file.read() == "old"
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_bytes() == booster.save_raw()
