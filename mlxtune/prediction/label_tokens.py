"""The tokens that training taught for each label, which depend on how the prompt ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.template import shared_start
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.image_tokens import is_image
from mlxtune.prediction.label_trie import Node, build_trie

_REQUEST = "~request~"
_CONTEXT_TOKENS = 8  # How far back in a prompt a label may change the tokens, by merging with them.
_REMEMBERED_ENDINGS = 16


@dataclass(frozen=True)
class _AnswerForm:
    """How labels are written after a prompt whose text ends in `asking`.

    Each of the `answers` takes the place of `asking`, since a template may open an answer in
    another way than it asks for one, as with an empty thought. `length` counts `asking`'s tokens.
    """

    asking: str
    answers: Sequence[str]
    length: int = 0


class LabelTokens:
    """Tokenizes the labels together with a prompt's end, as a training row is tokenized whole."""

    def __init__(self, encoder: Encoder, labels: Sequence[str]) -> None:
        self._encoder = encoder
        self._labels = labels
        self._after_ending = lru_cache(_REMEMBERED_ENDINGS)(self._tokenize_after)

    def after(self, prompt: list[int]) -> tuple[list[int], Node]:
        """Return the tokens that come before the first choice among labels, and the labels' trie.

        They are the prompt's, less any that merge with a label, and then those that all labels
        start with.
        """
        length = self._forms[0].length + _CONTEXT_TOKENS
        ending = np.array(prompt[-length:], np.int64)
        images = np.flatnonzero(is_image(ending))
        if len(images):
            ending = ending[images[-1] + 1 :]
        is_whole_prompt = len(ending) == len(prompt)
        replaced, root = self._after_ending(tuple(ending.tolist()), is_whole_prompt)
        return [*prompt[: len(prompt) - replaced], *root.path], root

    def _tokenize_after(self, ending: tuple[int, ...], is_whole_prompt: bool) -> tuple[int, Node]:
        """Return how many of a prompt's last tokens the labels replace, and the labels' trie."""
        text = self._encoder.tokenizer.decode(list(ending), clean_up_tokenization_spaces=False)
        form = next(form for form in self._forms if text.endswith(form.asking))
        before = text.removesuffix(form.asking)
        alone, *wholes = self._encode([text, *(before + answer for answer in form.answers)])
        kept = min(shared_start(alone, whole) for whole in wholes)
        replaced = len(alone) - kept
        replaceable = list(ending[1:] if is_whole_prompt else ending)  # Something has to be read.
        if replaced and replaceable[-replaced:] != alone[kept:]:
            # The text does not give the prompt's tokens back, so the labels simply follow those.
            return 0, self._trie(self._encode(self._labels))
        return replaced, self._trie([whole[kept:] for whole in wholes])

    def _trie(self, answers: list[list[int]]) -> Node:
        """Build the trie. An answer that the template does not close ends in the end token."""
        end = self._encoder.tokenizer.eos_token_id
        closing = [] if end is None else [end]
        return build_trie(self._labels, [(*answer, *closing) for answer in answers])

    @cached_property
    def _forms(self) -> list[_AnswerForm]:
        """The forms that an answer can take, longest `asking` first. The last fits any prompt."""
        forms = []
        prompt_format = self._encoder.format
        if prompt_format.has_template:
            forms.append(self._chat_form({}))
            read = prompt_format.template.variables_read(tools=None)
            if read is None or "enable_thinking" in read:  # A row may have its own value.
                forms += [self._chat_form({"enable_thinking": on}) for on in (False, True)]
        forms.append(_AnswerForm("", self._labels))
        return sorted(forms, key=lambda form: form.length, reverse=True)

    def _chat_form(self, variables: dict[str, bool]) -> _AnswerForm:
        """Read from a sample chat what the template writes after a request."""
        prompt_format = self._encoder.format
        render = prompt_format.renderer(variables=variables)
        chat = [turn("user", _REQUEST)]
        if prompt_format.system_prompt:
            chat.insert(0, turn("system", prompt_format.system_prompt))
        asking = render(chat, prompt=True).partition(_REQUEST)[2]
        answered = (render([*chat, turn("assistant", label)]) for label in self._labels)
        answers = [text.partition(_REQUEST)[2] for text in answered]
        # Decoding may space the tags differently, and prompts are recognized by their decoded text.
        request, asked = self._encode([_REQUEST, _REQUEST + asking])
        decoded = self._encoder.tokenizer.decode(asked, clean_up_tokenization_spaces=False)
        length = len(asked) - shared_start(request, asked)
        return _AnswerForm(decoded.partition(_REQUEST)[2], answers, length)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self._encoder.tokenizer
        return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
