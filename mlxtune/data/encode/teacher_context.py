"""Text that only the teacher sees, such as the passage that a question is about."""

from mlxtune.data.encode.messages import Chat


def with_context(messages: Chat, context: str) -> Chat:
    """Put the context first in the system message, so that rows which share it start alike."""
    if messages and messages[0]["role"] == "system":
        first, *rest = messages
        return [first | {"content": f"{context}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": context}, *messages]
