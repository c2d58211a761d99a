"""A piece of a document that can be read by itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Passage:
    """Some paragraphs, under the `title` of their document and of the sections that they are in.

    `source` is the file's path within the folder of documents.
    """

    source: str
    title: str
    text: str

    @property
    def with_title(self) -> str:
        """The passage as a model reads it."""
        return f"{self.title}\n\n{self.text}"
