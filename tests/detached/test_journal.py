"""The file that a campaign is saved in."""

import pytest

from jobqueue_core import JobqueueError
from jobqueue_core.detached.campaign import journal
from jobqueue_core.detached.campaign.journal import Journal, Save


def save(number):
    result = {"results": {number: ["s1", 0, 9, 9, "int"], number - 1: None}}
    return Save(
        {"facts": {"store": {}, "last": number}, "tasks": [[number, 0]], **result}, [b"\n" * 9]
    )


def test_a_save_that_is_torn_or_damaged_at_any_byte_leaves_the_one_before(tmp_path):
    writer = Journal(path := tmp_path / "journal")
    writer.replace(save(1))
    writer.append(save(2))
    before, sound = journal.read(path), writer.size
    writer.append(save(3))
    writer.close()
    whole = path.read_bytes()
    assert (journal.read(path).facts["last"], list(before.results)) == (3, [2])
    for at in range(sound, len(whole)):
        for torn in (whole[:at], whole[:at] + b"\xff" + whole[at + 1 :]):
            path.write_bytes(torn)
            assert journal.read(path) == before


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "is damaged"), (b"[1]\n", "is damaged"), (b'{"format": 2}\n', "Upgrade jobqueue-core")],
)
def test_one_that_cannot_be_read_is_named(tmp_path, content, words):
    (path := tmp_path / "journal").touch(0o600)
    path.write_bytes(content)
    with pytest.raises(JobqueueError, match=words):
        journal.read(path)


def test_an_earlier_owner_cannot_write_into_a_later_ones(tmp_path):
    first, second = Journal(tmp_path / "journal"), Journal(tmp_path / "journal")
    first.replace(save(1))
    second.replace(save(2))
    first.append(save(3))
    first.close()
    second.close()
    assert journal.read(tmp_path / "journal").facts["last"] == 2


def test_a_whole_save_with_an_impossible_index_is_named(tmp_path):
    wrong, writer = save(1), Journal(tmp_path / "journal")
    wrong.index["tasks"] = [[float("inf"), wrong.attach(b"")]]
    writer.replace(wrong)
    writer.close()
    with pytest.raises(JobqueueError, match="is damaged"):
        journal.read(tmp_path / "journal")
