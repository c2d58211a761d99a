"""Find where the trained tokens of a chat differ from those that a model would write.

That model is prompted for each answer, and writes until it stops. No code is shared with mlxtune.
"""

import itertools
import json
from typing import NamedTuple

from benchmarks.data.template_chats import WORD


class Word(NamedTuple):
    """One of the chat's words, the index of its message, and the range of its tokens."""

    text: str
    message: int
    start: int
    end: int

    @property
    def is_assistants(self):
        return not self.text.startswith("Other")


def shared_length(a, b):
    """Return the length of the prefix that two lists have in common."""
    for length, (one, other) in enumerate(zip(a, b, strict=False)):
        if one != other:
            return length
    return min(len(a), len(b))


def prompt_after(tokenizer, messages, tools, word):
    """Return the tokens after `word` that close `messages`, and those that ask for an answer."""
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]
    for chat in (messages, in_parts):  # Some templates take only one of the two forms.
        try:
            plain = tokenizer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=False, tokenize=False
            )
            prompt = tokenizer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            continue
        if word in prompt:
            plain_end = tokenizer.encode(plain.rpartition(word)[2], add_special_tokens=False)
            prompt_end = tokenizer.encode(prompt.rpartition(word)[2], add_special_tokens=False)
            shared = shared_length(plain_end, prompt_end)
            return prompt_end[:shared], prompt_end[shared:]
    return [], []


class EncodedChat:
    """A row, and the tokens that mlxtune made of it. A gap is the tokens between two words."""

    def __init__(self, row, encoded, tokenizer):
        self.row = row
        self.encoded = encoded
        self.tokenizer = tokenizer
        self.tokens = encoded.tokens.tolist()
        self.trained = encoded.trained.tolist()
        self.words = self._find_words()
        request = [{"role": "user", "content": "Other0x0"}]
        _, self.header = prompt_after(tokenizer, request, row["tools"], "Other0x0")

    def faults(self):
        """Yield a sentence for each fault."""
        yield from self._missing_words()
        for word in self.words:
            if set(self.trained[word.start : word.end]) != {word.is_assistants}:
                yield f"{word.text} is {'not trained' if word.is_assistants else 'trained'}"
        if self.words and any(self.trained[: self.words[0].start]):
            yield "the text before the first message is trained"
        for word, following in itertools.pairwise([*self.words, None]):
            yield from self._faults_of_gap(word, following)

    def _find_words(self):
        pieces = [self.tokenizer.decode([token]) for token in self.tokens]
        token_of_letter = [index for index, piece in enumerate(pieces) for _ in piece]
        words = []
        for match in WORD.finditer("".join(pieces)):
            start = token_of_letter[match.start()]
            end = token_of_letter[match.end() - 1] + 1
            words.append(Word(match[0], int(match[2]), start, end))
        return words

    def _has_notice(self, phrase):
        return any(phrase in notice for notice in self.encoded.notices)

    def _missing_words(self):
        written = {match[0] for match in WORD.finditer(json.dumps(self.row))}
        missing = written - {word.text for word in self.words}
        if not self._has_notice("leaves out"):
            for text in sorted(missing):
                yield f"{text} vanishes without a notice"

    def _faults_of_gap(self, word, following):
        """Check the gap after `word`. After the last word, `following` is None."""
        gap = slice(word.end, following.start if following else len(self.tokens))
        tokens = self.tokens[gap]
        trained = self.trained[gap]
        answer_follows = following is not None and following.is_assistants
        if word.is_assistants and answer_follows and word.message == following.message:
            if not all(trained):
                yield f"there is a hole in the answer after {word.text}"
            return
        if self._first_header_is_trained(gap):
            yield f"a header after {word.text} is trained"
        if word.is_assistants:
            yield from self._faults_after_answer(word, tokens, trained, answer_follows)
        elif answer_follows:
            yield from self._faults_before_answer(word, following, tokens, trained)
        elif any(trained):
            yield f"the text after {word.text} is trained"

    def _first_header_is_trained(self, gap):
        """Look at the first header only, since a model writes any other to open a further part."""
        if not self.header:
            return False
        for start in range(gap.start, gap.stop):
            end = start + len(self.header)
            if self.tokens[start:end] == self.header:
                return all(self.trained[start:end])
        return False

    def _faults_after_answer(self, word, tokens, trained, answer_follows):
        stops = [n for n, token in enumerate(tokens) if token in self.tokenizer.eos_token_ids]
        if not stops:
            if not self._has_notice("generation stops"):
                yield f"the answer with {word.text} has no stop token, and no notice says so"
            return
        end = stops[0] + 1
        if not all(trained[:end]):
            yield f"the answer with {word.text} is not trained through its stop token"
        if not answer_follows and any(trained[end:]):
            yield f"the text after the stop token of {word.text} is trained"

    def _faults_before_answer(self, word, answer, tokens, trained):
        earlier = self.row["messages"][: answer.message]
        closing, asking = prompt_after(self.tokenizer, earlier, self.row["tools"], word.text)
        if asking:
            start = self._prompt_length(closing, asking, tokens)
            if any(trained[:start]) or not all(trained[start:]):
                yield f"the answer with {answer.text} does not start where its prompt ends"
        elif trained != sorted(trained):
            yield f"the header before {answer.text} is trained"

    def _prompt_length(self, closing, asking, tokens):
        """Count the `tokens` of a gap that are the prompt's, or else the usual header's."""
        if shared_length(closing, tokens) < len(closing):  # The last message closes in its own way.
            length, start = max((shared_length(asking, tokens[n:]), n) for n in range(len(tokens)))
            return start + length
        rest = tokens[len(closing) :]
        return len(closing) + (shared_length(asking, rest) or shared_length(self.header, rest))
