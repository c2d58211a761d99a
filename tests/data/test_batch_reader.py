"""Rows and prompts that a program hands over one batch at a time."""

import pytest

from mlxtune.config import Features
from mlxtune.data.batch_reader import BatchReader, EntryError
from mlxtune.data.encode.errors import TooLongError
from tests import tiny
from tests.data import marked


@pytest.fixture
def reader(tmp_path):
    return BatchReader(marked.encoder(tmp_path, tiny.TEMPLATE, max_seq_length=10), Features())


def test_a_prompt_that_is_too_long_raises_its_length_and_the_limit(reader):
    with pytest.raises(EntryError, match=r"^prompts\[1\]: it needs 11 tokens") as raised:
        reader.prompts([[9] * 9, [9] * 10])
    reason = raised.value.reason
    assert isinstance(reason, TooLongError)
    assert (reason.length, reason.limit) == (11, 10)


def test_a_notice_comes_once_for_all_batches(reader, caplog):
    for _ in range(2):
        reader.rows([{"text": "a"}, {"text": "b", "topic": "c"}])
    assert caplog.text.count("In rows[1] and any like it, the field topic is not used.") == 1
