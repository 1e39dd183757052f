"""Processes can share memory wherever Python runs."""

import ctypes
import mmap
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from duly.runtime.shared_memory import new_file


@pytest.fixture
def no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))


def without_memfd_create(monkeypatch, **libc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: SimpleNamespace(**libc))


def assert_is_shared(descriptor):
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        assert not os.get_inheritable(descriptor)
        file.write(bytes(2))
        program = f"import mmap; mmap.mmap({descriptor}, 2)[:] = b'hi'"
        with mmap.mmap(descriptor, 2) as memory:
            subprocess.run([sys.executable, "-c", program], pass_fds=[descriptor], check=True)
            assert memory[:] == b"hi"


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere it takes a temporary file.")
@pytest.mark.parametrize("lacking", ["nothing", "python", "libc"])
def test_linux_needs_no_disk_whatever_lacks_memfd_create(monkeypatch, no_disk, lacking):
    if lacking == "python":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    elif lacking == "libc":
        without_memfd_create(monkeypatch, syscall=ctypes.CDLL(None).syscall)
    assert_is_shared(new_file())


def test_macos_takes_a_temporary_file(monkeypatch):
    with monkeypatch.context() as patch:
        without_memfd_create(patch)
        patch.setattr(sys, "platform", "darwin")
        descriptor = new_file()
    assert_is_shared(descriptor)


def test_with_neither_memory_nor_disk_the_error_says_what_to_set(monkeypatch, no_disk):
    without_memfd_create(monkeypatch, memfd_create=lambda *_: -1)
    with pytest.raises(OSError, match=r"memfd_create.*No such file.*Set TMPDIR"):
        new_file()
