"""The three requests that are made of a model, each after a few worked examples.

The examples are what lets even a small model keep to the form. What varies comes last in each
prompt, so that the examples and the passage are read once for a whole batch.
"""

from mlxtune.data.encode.messages import Chat, turn
from mlxtune.documents.passage import Passage

_OLD_BOAT = "The oldest of the three boats is the Petrel."
_BUILT = (
    "Built in 1962 by Olsen Marine, it carries up to 40 cars (or 12 lorries) to Tarn Island, where"
    " it also refuels."
)
_TICKETS = (
    "Of the 9,200 tickets sold in May, 3,100 went to pupils and 450 to cyclists, who must stay on"
    ' the upper deck, also called "the Roost".'
)
_EXAMPLE = Passage("", "Harwick Ferries", f"{_OLD_BOAT} {_BUILT} {_TICKETS}")
_BUILDER = "The Petrel was built by Olsen Marine."
_HONEY = "A strong colony needs 18 kg of honey for the winter."
_BAGS = "Visitors must leave their bags in the blue room."


def for_facts(context: str, sentence: str) -> Chat:
    """Ask for the facts in a sentence, one on each line. `context` is its title or its passage."""
    return _chat(
        "Split the sentence into short, simple facts that can be understood alone. Keep every name"
        " and number, and the language of the text.",
        f"{_EXAMPLE.with_title}\n\nSentence: {_BUILT}",
        "- The Petrel was built in 1962.\n"
        f"- {_BUILDER}\n"
        "- The Petrel carries up to 40 cars.\n"
        "- The Petrel carries up to 12 lorries.\n"
        "- The Petrel goes to Tarn Island.\n"
        "- The Petrel refuels at Tarn Island.",
        f"Sentence: {_TICKETS}",
        "- Harwick Ferries sold 9,200 tickets in May.\n"
        "- 3,100 tickets went to pupils in May.\n"
        "- 450 tickets went to cyclists in May.\n"
        "- Cyclists must stay on the upper deck of the Petrel.\n"
        '- The upper deck of the Petrel is also called "the Roost".',
        f"{context}\n\nSentence: {sentence}",
    )


def for_question(fact: str, title: str = "") -> Chat:
    """Ask for a question that a fact answers. It is to name the `title`'s topic, if there is one."""
    examples = [
        (_EXAMPLE.title, _BUILDER, "Which company built the Petrel?"),
        ("Beekeeping", _HONEY, "How much honey does a strong colony of bees need for the winter?"),
        ("Tarn Museum", _BAGS, "Where do visitors to the museum have to leave their bags?"),
    ]
    texts = []
    for example_title, example_fact, question in examples:
        texts += [f"({example_title}) {example_fact}" if title else example_fact, question]
    return _chat(
        "Write one short question that the fact answers, in the language of the fact. It must make"
        " sense to someone who has not seen the fact.",
        *texts,
        f"({title}) {fact}" if title else fact,
    )


def for_answer(passage: Passage, fact: str, question: str) -> Chat:
    """Ask for the answer to a question, with the passage in view and its fact pointed out."""
    return _chat(
        "Answer the question in one sentence, with the words of the fact.",
        f"Fact: {_HONEY}\nQuestion: What do bees live on when it is cold?",
        _HONEY,
        f"Fact: {_BAGS} Coats go to the cloakroom.\nQuestion: What is the blue room for?",
        _BAGS,
        f"{passage.with_title}\n\nFact: {fact}\nQuestion: {question}",
    )


def _chat(instruction: str, first: str, *later: str) -> Chat:
    """Make turns of the user and the assistant. Not every template has a system message."""
    texts = [f"{instruction}\n\n{first}", *later]
    return [turn("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
